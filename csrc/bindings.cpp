// The Python module of the CPU kernels, with one submodule for each instruction set that the processor runs.
#include "bindings.h"

#include "buffer.h"

extern const char kSourceDigests[];  // written by CMakeLists.txt

PYFUSE_DECLARE_WEAK_KERNELS(baseline)
#ifdef __x86_64__
PYFUSE_DECLARE_WEAK_KERNELS(avx2)
PYFUSE_DECLARE_WEAK_KERNELS(avx512)
#endif
#ifdef PYFUSE_BFLOAT16
namespace pyfuse::bfloat16 {
PYFUSE_DECLARE_FORWARD(bfloat16_hpdcb, Pooled<Hpdcb>)
}
#endif

namespace pyfuse {
namespace {

struct Runner {
  using Context = pyfuse::Context;
  Context context;

  explicit Runner(py::handle threads) : context{threads.cast<int>()} {}

  template <class Kernel, class... Arrays>
  void run(Kernel kernel, const Arrays&... arrays) const {
    py::gil_scoped_release released;
    kernel(arrays..., context);
  }
};

// Whether the dispatcher would hand the tensor to a CPU kernel as it is, and autograd would not record it.
bool is_plain(py::handle tensor, bool grad_enabled) {
  static const py::handle kTensor = py::object(py::module_::import("torch").attr("Tensor")).release(),
                          kParameter = py::object(py::module_::import("torch.nn").attr("Parameter")).release(),
                          kOnCpu = interned("is_cpu"), kNegated = interned("is_neg"),
                          kWanted = interned("requires_grad");
  const py::handle type = py::type::handle_of(tensor);
  return (type.is(kTensor) || type.is(kParameter)) && !(grad_enabled && tensor.attr(kWanted).ptr() == Py_True) &&
         tensor.attr(kOnCpu).ptr() == Py_True && call_method(tensor, kNegated).ptr() == Py_False;
}

template <class T>
py::bytes as_bytes(const std::vector<T>& items) {
  return {reinterpret_cast<const char*>(items.data()), items.size() * sizeof(T)};
}

// For lists of tensors: all their shapes and types as a key, and then each list's Arrays. None unless all are plain.
py::object read_plain(const py::tuple& lists, bool grad_enabled) {
  py::tuple read(lists.size() + 1);
  std::vector<Array> arrays;
  std::vector<Index> key;
  arrays.reserve(16), key.reserve(256);
  try {
    for (size_t list = 0; list < lists.size(); ++list, arrays.clear()) {
      for (const py::handle tensor : py::list(lists[list])) {
        if (!is_plain(tensor, grad_enabled)) return py::none();
        Index dimensions;
        const Array& array = arrays.emplace_back(to_array(tensor, &dimensions));
        if (!array && array.batch() > 0) return py::none();  // such as autograd's zeros, which have no memory
        key.insert(key.end(),
                   {dimensions, Index(array.type), array.size[0], array.size[1], array.size[2], array.size[3]});
      }
      read[list + 1] = as_bytes(arrays);
    }
  } catch (const std::exception&) {  // a sparse or an integer tensor, say, which the long way deals with
    return py::none();
  }
  read[0] = as_bytes(key);
  return read;
}

}  // namespace
}  // namespace pyfuse

#define BIND_TARGET(name, usable)                     \
  if (usable) {                                       \
    namespace kernels = pyfuse::name;                 \
    py::module_ target = module.def_submodule(#name); \
    PYFUSE_BIND_KERNELS                               \
    instruction_sets.append(#name);                   \
  }

PYBIND11_MODULE(_pyfuse_native, module) {
  using namespace pyfuse;
  py::list instruction_sets;
  BIND_TARGET(baseline, true)
#ifdef __x86_64__
  BIND_TARGET(avx2, __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
  BIND_TARGET(avx512, __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
#endif
#ifdef PYFUSE_BFLOAT16
  if (py::hasattr(module, "avx512") && __builtin_cpu_supports("avx512bf16")) {
    namespace kernels = pyfuse::bfloat16;
    py::module_ target = module.attr("avx512");
    PYFUSE_BIND_FORWARD(bfloat16_hpdcb, Pooled<Hpdcb>)
  }
#endif
  module.def("read_plain", read_plain);
  module.attr("instruction_sets") = instruction_sets;
  module.attr("sources") = static_cast<const char*>(kSourceDigests);
#ifdef _OPENMP
  module.attr("threaded") = true;
#else
  module.attr("threaded") = false;
#endif

  py::class_<Buffer>(module, "Buffer", py::buffer_protocol()).def(py::init<size_t>()).def_buffer([](Buffer& buffer) {
    return py::buffer_info(static_cast<uint8_t*>(buffer.data()), static_cast<py::ssize_t>(buffer.bytes()));
  });
}
