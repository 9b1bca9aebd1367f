// The Python module of the CPU kernels, with one submodule for each instruction set that the processor runs.
#include "bindings.h"

#include "buffer.h"

extern const char kSourceDigests[];  // written by CMakeLists.txt

PYFUSE_DECLARE_KERNELS(baseline)
#ifdef __x86_64__
PYFUSE_DECLARE_KERNELS(avx2)
PYFUSE_DECLARE_KERNELS(avx512)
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

// Each field as a dispatcher schema declares it, such as "Tensor x" or "float slope".
py::list declarations(const Fields& fields) {
  constexpr const char* kTypes[] = {"Tensor ", "bool ", "int ", "float ", "float "};  // in the order of Fields::Kind
  py::list list;
  for (const auto* group : {&fields.tensors, &fields.options}) {
    for (const Fields::Field& field : *group) list.append(kTypes[int(field.kind)] + field.name);
  }
  return list;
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
  py::dict signatures;
#define DESCRIBE(name, Op) \
  signatures[#name] = py::make_tuple(declarations(fields_of<Op::In>()), declarations(fields_of<Op::Out>()));
  PYFUSE_OPS(DESCRIBE)
  module.attr("signatures") = signatures;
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
