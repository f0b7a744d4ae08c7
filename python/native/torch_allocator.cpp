// Implements the Allocator that is backed by torch tensors.
#include "torch_allocator.hpp"

#include <mutex>
#include <vector>

namespace tokenferry::python {
namespace {

// Tensors released by a library thread. That thread must not block on the GIL, because the holder of the GIL
// may be joining it.
class DeferredReleases {
 public:
  static DeferredReleases& get_instance() {
    static auto* const instance = new DeferredReleases;  // leaked: results may outlive static destructors
    return *instance;
  }

  void add(nb::handle tensor) {
    const std::lock_guard lock(mutex_);
    tensors_.push_back(tensor);
  }
  // The caller must hold the GIL.
  void release_all() {
    std::unique_lock lock(mutex_);
    const std::vector<nb::handle> tensors = std::exchange(tensors_, {});
    lock.unlock();
    for (const nb::handle tensor : tensors) tensor.dec_ref();
  }

 private:
  std::mutex mutex_;
  std::vector<nb::handle> tensors_;
};

struct TensorOwner {
  nb::handle tensor;

  void operator()(void*) const {
    if (!nb::is_alive()) return;
    if (PyGILState_GetThisThreadState() == nullptr) return DeferredReleases::get_instance().add(tensor);
    GilRelease::run_with_gil([&] { tensor.dec_ref(); });
  }
};

class TorchAllocator final : public Allocator {
 public:
  std::shared_ptr<void> allocate(const ArraySpec& spec, Device device, Stream stream) override {
    std::shared_ptr<void> memory;
    GilRelease::run_with_gil([&] { memory = allocate_tensor(spec, device, stream); });
    return memory;
  }

  void record_stream(const std::shared_ptr<void>& memory, Stream stream) override {
    const nb::handle tensor = find_tensor(memory);
    if (!tensor) return;
    GilRelease::run_with_gil(
        [&] { import_module().attr("record_stream")(tensor, reinterpret_cast<uintptr_t>(stream)); });
  }

 private:
  std::shared_ptr<void> allocate_tensor(const ArraySpec& spec, Device device, Stream stream) {
    DeferredReleases::get_instance().release_all();
    if (!allocate_) allocate_ = nb::object(import_module().attr("allocate")).release();
    const nb::tuple shape =
        spec.columns ? nb::make_tuple(spec.rows, *spec.columns) : nb::make_tuple(spec.rows);
    try {
      nb::object tensor =
          allocate_(shape, spec.dtype, get_gpu_index(device), reinterpret_cast<uintptr_t>(stream));
      void* data = reinterpret_cast<void*>(nb::cast<uintptr_t>(tensor.attr("data_ptr")()));
      return {data, TensorOwner{tensor.release()}};
    } catch (const nb::python_error& error) {
      // Keep only the message, which is sent to the peers. The traceback would keep the caller's tensors
      // alive.
      if (error.matches(PyExc_MemoryError)) throw TorchOutOfMemory(nb::str(error.value()).c_str());
      throw;
    }
  }

  static nb::module_ import_module() { return nb::module_::import_("tokenferry._torch.allocator"); }

  nb::handle allocate_;  // never released
};

}  // namespace

std::shared_ptr<Allocator> get_torch_allocator() {
  static const auto allocator = std::make_shared<TorchAllocator>();
  return allocator;
}

nb::handle find_tensor(const std::shared_ptr<void>& memory) {
  const auto* owner = std::get_deleter<TensorOwner>(memory);
  return owner != nullptr ? owner->tensor : nb::handle();
}

}  // namespace tokenferry::python
