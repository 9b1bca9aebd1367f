// The Python module of the CUDA kernels. It loads without a driver, which only describe_card and launches need.
#include "bindings.h"

#include "cuda/basics.h"

PYFUSE_DECLARE_KERNELS(cuda)

namespace pyfuse {
namespace {

// Launches return at once, so they keep the GIL, which `allocate` needs.
struct Runner {
  using Context = cuda::Context;
  Context context;

  // `setting` is (device, stream, card, allow_tf32, allocate), where `allocate(bytes)` returns an address.
  explicit Runner(const py::tuple& setting)
      : context{setting[0].cast<int>(), reinterpret_cast<void*>(setting[1].cast<uintptr_t>()),
                setting[2].cast<cuda::Card>(), setting[3].cast<bool>(),
                [allocate = py::object(setting[4])](size_t bytes) {
                  return reinterpret_cast<void*>(allocate(bytes).cast<uintptr_t>());
                }} {}

  template <class Kernel, class... Arrays>
  void run(Kernel kernel, const Arrays&... arrays) const {
    kernel(arrays..., context);
  }
};

}  // namespace
}  // namespace pyfuse

PYBIND11_MODULE(PYFUSE_MODULE, target) {
  using namespace pyfuse;
  namespace kernels = cuda;
  PYFUSE_BIND_KERNELS
  py::class_<cuda::Card>(target, "Card", py::module_local())
      // Tests lower these two, so that one block walks every tile.
      .def_readwrite("multiprocessors", &cuda::Card::multiprocessors)
      .def_readwrite("resident_blocks", &cuda::Card::resident_blocks)
      .def_readonly("shared_bytes", &cuda::Card::shared_bytes)
      .def_readonly("tensor_cores", &cuda::Card::tensor_cores)
      .def("fits_hpdcb", [](const cuda::Card& card, py::handle dtype, int channels) {
        return cuda::hpdcb_fits(card, to_type(dtype), channels);
      });
  target.def("describe_card", cuda::describe_card);
}
