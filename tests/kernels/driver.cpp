// Runs one kernel call without Python, for a kernel that only an emulator can run.
// The request comes on standard input and the arrays go to standard output; see remote.py.
#include <cstdio>
#include <cstdlib>
#include <list>
#include <vector>

#include "cpu/api.hpp"

using namespace gramfit;

namespace gramfit {
extern const Kernel kernel_remote;
}

namespace {

std::list<std::vector<char>> inputs, outputs;

char* receive(Index bytes) {
    char* data = inputs.emplace_back(bytes + 1).data();
    if (std::fread(data, 1, bytes, stdin) != size_t(bytes)) std::exit(2);
    return data;
}

template <class T = Index>
T receive_one() {
    return *reinterpret_cast<T*>(receive(sizeof(T)));
}

View receive_view() {
    const Index bytes = receive_one();
    if (bytes < 0) return {};
    const Index offset = receive_one(), fit = receive_one(), row = receive_one(), column = receive_one();
    const bool single = receive_one() == 4;
    return {receive(bytes) + offset, fit, row, column, single};
}

// The next result, of the size that the request gives; null if it is not wanted.
template <class T = double>
T* result() {
    const Index bytes = receive_one();
    return bytes < 0 ? nullptr : reinterpret_cast<T*>(outputs.emplace_back(bytes + 1).data());
}

}  // namespace

int main() {
    const bool sums = receive_one();
    const Model model{receive_one(), receive_one(), int(receive_one()), int(receive_one()), 0,
                      receive_one<Limits>()};
    const Problem problem{receive_view(), receive_view(), receive_view(), receive_view(),
                          receive_one(), receive_one()};
    if (sums) {
        const SumsBatch out{result(), result(), result(), result(), result(), result<Index>()};
        kernel_remote.sums(problem, model, true, out, 2);
    } else {
        const Solutions out{result(), result<int>(), result<bool>(), result<Index>(), result(), result(),
                            result(), result(),      result(),       result(),        result()};
        kernel_remote.fit(problem, model, out, 2);
    }
    for (const auto& array : outputs) std::fwrite(array.data(), 1, array.size() - 1, stdout);
}
