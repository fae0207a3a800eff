// How many threads this process may use. Nothing here needs Python.
#include <algorithm>
#include <atomic>
#include <cctype>
#include <chrono>
#include <climits>
#include <cstdlib>
#include <fstream>
#include <stdexcept>
#include <string>
#include <thread>

#ifdef __linux__
#include <sched.h>
#endif

#include "api.hpp"

namespace gramfit {
namespace {

constexpr int UNLIMITED = INT_MAX;
std::atomic<int (*)()> blas_getter{nullptr};
thread_local int own_limit = UNLIMITED;

int usable_cpus() {
#ifdef __linux__
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
    return std::max(1, int(std::thread::hardware_concurrency()));
}

// The quota of one control group, in CPUs, rounded up. No quota reads "max" in version 2, and -1.
int quota_of(const std::string& folder) {
    long long quota = 0, period = 0;
    if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {
        std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
        std::ifstream(folder + "/cpu.cfs_period_us") >> period;
    }
    if (quota <= 0 || period <= 0) return UNLIMITED;
    return int(std::min<long long>((quota + period - 1) / period, UNLIMITED));
}

// A quota can change while the process runs, so it is read again after a second.
int recent_cpu_quota() {
    using namespace std::chrono;
    static std::atomic<long long> second{-1};
    static std::atomic<int> quota{UNLIMITED};
    const long long now = duration_cast<seconds>(steady_clock::now().time_since_epoch()).count();
    if (second != now) quota = cpu_quota(""), second = now;
    return quota;
}

int positive(long long count) {
    return count < 1 ? UNLIMITED : int(std::min<long long>(count, UNLIMITED));
}

// OpenMP's variable may list a count for each level of nesting. A wrong one is not ours to refuse.
int borrowed_setting(const char* name) {
    const char* const text = std::getenv(name);
    return positive(text ? std::strtoll(text, nullptr, 10) : 0);
}

// 0 if there is none.
int own_setting() {
    const char* text = std::getenv("GRAMFIT_NUM_THREADS");
    while (text && std::isspace(static_cast<unsigned char>(*text))) ++text;
    if (!text || !*text) return 0;
    char* rest;
    const long long count = std::strtoll(text, &rest, 10);
    while (std::isspace(static_cast<unsigned char>(*rest))) ++rest;
    if (count < 1 || *rest)
        throw std::invalid_argument("GRAMFIT_NUM_THREADS must be a positive integer, not '" +
                                    std::string(text) + "'");
    return positive(count);
}

// Our own variable overrides the others', but not a limit that was put on the BLAS since.
int user_limit() {
    const auto getter = blas_getter.load();
    const int own = own_setting(), blas = positive(getter ? getter() : 0);
    if (!own) return std::min(blas, borrowed_setting("OMP_NUM_THREADS"));
    for (const char* name : {"OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"})
        if (borrowed_setting(name) == blas) return own;
    return std::min(own, blas);
}

}  // namespace

// Every group above the process's own binds it too. A container may see its own group mounted as
// the top, where the walk ends.
int cpu_quota(const char* root) {
    int quota = UNLIMITED;
    std::ifstream groups(root + std::string("/proc/self/cgroup"));
    for (std::string id, kinds, path; std::getline(groups, id, ':') &&
                                      std::getline(groups, kinds, ':') &&
                                      std::getline(groups, path);) {
        if (!kinds.empty() && ("," + kinds + ",").find(",cpu,") == std::string::npos) continue;
        std::string mount = root + std::string("/sys/fs/cgroup");
        if (!kinds.empty()) mount += "/cpu";  // version 1
        for (path += '/'; path.find('/') != std::string::npos;) {
            path.erase(path.rfind('/'));
            quota = std::min(quota, quota_of(mount + path));
        }
    }
    return quota;
}

int thread_limit() {
    return std::min({usable_cpus(), recent_cpu_quota(), user_limit(), own_limit});
}

void follow_blas(int (*getter)()) { blas_getter = getter; }

int limit_this_thread(int threads) {
    std::swap(own_limit, threads);
    return threads;
}

}  // namespace gramfit
