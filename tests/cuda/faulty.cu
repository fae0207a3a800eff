// Kernels with one fault each, to show that the emulation notices.
#define GF_KERNEL(threads, blocks) extern "C" __global__ void

struct Record {
    long long call[2];
    double* out;
};

GF_KERNEL(192, 1) missing_barrier(Record job, long long) {
    shared_memory[threadIdx.x] = 1;
    job.out[blockIdx.x * blockDim.x + threadIdx.x] = shared_memory[blockDim.x - 1 - threadIdx.x];
}

GF_KERNEL(192, 1) missing_warp_barrier(Record job, long long) {
    shared_memory[threadIdx.x] = 1;
    __shfl_xor_sync(~0u, 0.0, 1);
    job.out[blockIdx.x * blockDim.x + threadIdx.x] = shared_memory[threadIdx.x ^ 1];
}

GF_KERNEL(192, 1) clashing_blocks(Record job, long long) { job.out[threadIdx.x] = blockIdx.x; }

GF_KERNEL(192, 1) split_barrier(Record, long long) {
    if (threadIdx.x) __syncthreads();
}

GF_KERNEL(192, 1) split_warp(Record, long long) {
    if (threadIdx.x) __syncwarp();
}

GF_KERNEL(192, 1) global_overrun(Record job, long long) {
    job.out[blockIdx.x * blockDim.x + threadIdx.x + 1] = 1;
}

GF_KERNEL(192, 1) shared_overrun(Record, long long) { shared_memory[threadIdx.x + 1] = 1; }
