// The parts of the operators that require C++: throwing after Rust has returned, catching before it resumes, and
// deleting what libtorch allocated with `new`.
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <exception>
#include <optional>
#include <stdexcept>
#include <typeinfo>
#include <utility>

using Kernel = void (*)(uint64_t* stack, uint64_t argument_count, uint64_t result_count);

// Returns null on success, and otherwise a message that lives until the thread's next failure.
extern "C" const char* sparsevox_run(size_t index, uint64_t* stack);
extern "C" void sparsevox_loaded();

namespace {

constexpr size_t MAX_OPERATORS = 64;

// The exception of the thread's last failed allocation, until it is reported.
thread_local std::exception_ptr allocation_failure;

// libtorch passes no state to a kernel, so each operator needs a function of its own.
template <size_t Index> void kernel(uint64_t* stack, uint64_t, uint64_t) {
    const char* message = sparsevox_run(Index, stack);
    if (!message) return;
    // Only libtorch can create the exception that Python sees as torch.OutOfMemoryError.
    if (auto failure = std::exchange(allocation_failure, nullptr)) std::rethrow_exception(failure);
    throw std::runtime_error(message);
}

template <size_t... Index> constexpr std::array<Kernel, sizeof...(Index)> make_kernels(std::index_sequence<Index...>) {
    return {kernel<Index>...};
}

constexpr auto KERNELS = make_kernels(std::make_index_sequence<MAX_OPERATORS>());

__attribute__((constructor)) void on_load() { sparsevox_loaded(); }

// The following types have the calling convention of the libtorch types that they name.

// c10::IntArrayRef.
struct Sizes {
    const int64_t* data;
    size_t length;
};

// c10::Device.
struct Device {
    int8_t type, index;
};

// at::Tensor. Its destructor makes functions return it through a hidden pointer.
struct Tensor {
    void* impl;
    ~Tensor() {}
};

// at::detail::empty_cpu and empty_cuda: the sizes, dtype, layout, device, pin_memory and memory_format.
using Empty = Tensor (*)(Sizes, std::optional<int8_t>, std::optional<int8_t>, std::optional<Device>,
                         std::optional<bool>, std::optional<int8_t>);

}  // namespace

// Returns a handle that owns a new contiguous tensor, or null after storing the exception.
extern "C" void* sparsevox_allocate(Empty empty, const int64_t* sizes, size_t rank, int8_t dtype, int8_t device_type,
                                    int8_t device_index) try {
    return new Tensor(empty({sizes, rank}, dtype, {}, Device{device_type, device_index}, {}, {}));
} catch (...) {
    allocation_failure = std::current_exception();
    return nullptr;
}

// Returns the message of the stored exception, which is valid until that is cleared, or null if there is none.
extern "C" const char* sparsevox_get_allocation_failure(bool* is_out_of_memory) try {
    if (allocation_failure) std::rethrow_exception(allocation_failure);
    return nullptr;
} catch (const std::exception& failure) {
    // torch's CPU allocator throws a plain c10::Error.
    *is_out_of_memory = std::strstr(typeid(failure).name(), "OutOfMemoryError") ||
                        std::strstr(failure.what(), "DefaultCPUAllocator: can't allocate memory");
    return failure.what();
} catch (...) {
    return "unknown exception";
}

extern "C" void sparsevox_clear_allocation_failure() { allocation_failure = nullptr; }

extern "C" Kernel sparsevox_kernel(size_t index) { return index < KERNELS.size() ? KERNELS[index] : nullptr; }

// Returns null if `wrap` throws.
extern "C" void* sparsevox_wrap(void* (*wrap)(void*), void* tensor) try { return wrap(tensor); } catch (...) {
    return nullptr;
}

extern "C" uint64_t sparsevox_unbox(uint64_t* box) {
    uint64_t value = *box;
    delete box;
    return value;
}
