// Functions that neither tch nor torch's C interface provides. No CUDA header is needed.
#include <ATen/core/TensorBase.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <cstdio>

// Must match `StorageInfo` in ffi.rs.
struct StorageInfo {
    const void* base_ptr;
    size_t byte_count, offset;
};

// Copies an exception's message to a buffer that stays valid until this thread's next failure. It does not allocate.
static const char* save_message(const std::exception& error) noexcept {
    thread_local char message[1024];
    const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
    std::snprintf(message, sizeof message, "%s", torch_error ? torch_error->what_without_backtrace() : error.what());
    return message;
}

extern "C" {

// Returns the reason why the elements cannot be read from memory through the strides, or null if they can.
const char* sparsevox_torch_get_unsupported_reason(const at::TensorBase* tensor) noexcept {
    if (!tensor->defined()) return "an undefined one";
    if (tensor->is_nested()) return "a nested one";
    if (tensor->layout() != c10::kStrided || !tensor->has_storage()) return "a sparse or opaque one";
    if (!tensor->is_cpu() && !tensor->is_cuda()) return "one on another device";
    if (tensor->is_neg()) return "a lazily negated one: call resolve_neg first";
    return tensor->_is_zerotensor() ? "zeros that have no memory" : nullptr;
}

// Describes the tensor's storage. With `unshare`, copy-on-write storage is materialized first. Returns null, or an
// error message.
const char* sparsevox_torch_get_storage(const at::TensorBase* tensor, bool unshare, StorageInfo* info) noexcept try {
    const c10::Storage& storage = tensor->storage();
    // The size is reported even if unsharing fails.
    info->byte_count = storage.nbytes();
    *info = {unshare ? storage.mutable_data() : storage.data(), storage.nbytes(), size_t(tensor->storage_offset())};
    return nullptr;
} catch (const std::exception& error) {
    return save_message(error);
}

// Makes it an error to grow the storage, which would move it.
void sparsevox_torch_forbid_resizing(const at::TensorBase* tensor) noexcept {
    tensor->unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl()->set_resizable(false);
}

// Tells torch's allocator that the current stream uses the storage, whichever stream it was allocated on.
// Returns null, or an error message.
const char* sparsevox_torch_record_stream(const at::TensorBase* tensor) noexcept try {
    const c10::impl::VirtualGuardImpl backend(tensor->device().type());
    backend.recordDataPtrOnStream(tensor->storage().data_ptr(), backend.getStream(tensor->device()));
    return nullptr;
} catch (const std::exception& error) {
    return save_message(error);
}

// Stubs for functions that a CPU-only libtorch lacks. `TorchGpu::new` returns an error before any is called.
#ifdef WITHOUT_CUDA
int aoti_torch_get_current_cuda_stream(int32_t, void**) { return 1; }
int aoti_torch_create_cuda_stream_guard(void*, int32_t, void**) { return 1; }
int aoti_torch_delete_cuda_stream_guard(void*) { return 1; }
int torch_get_cuda_stream_from_pool(bool, int32_t, void**) { return 1; }
#endif
}
