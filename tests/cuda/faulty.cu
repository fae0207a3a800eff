// Kernels with one fault each, to show that the emulation notices.

extern "C" __global__ void missing_barrier(double* out) {
    shared_memory[threadIdx.x] = 1;
    out[blockIdx.x * blockDim.x + threadIdx.x] = shared_memory[blockDim.x - 1 - threadIdx.x];
}

extern "C" __global__ void clashing_blocks(double* out) { out[threadIdx.x] = blockIdx.x; }

extern "C" __global__ void split_barrier(double* out) {
    if (threadIdx.x) __syncthreads();
}

extern "C" __global__ void global_overrun(double* out) {
    out[blockIdx.x * blockDim.x + threadIdx.x + 1] = 1;
}

extern "C" __global__ void shared_overrun(double* out) { shared_memory[threadIdx.x + 1] = 1; }
