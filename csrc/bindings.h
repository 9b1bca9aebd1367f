// Binds kernels to Python. It reads tensors through their Python methods, so nothing links libtorch.
#pragma once

#include <pybind11/pybind11.h>

#include <array>

#include "arguments.h"

namespace pyfuse {

namespace py = pybind11;

inline Type to_type(py::handle dtype) {
  // In the order of Type. Python lets no other dtype through.
  static const auto kKnown = [] {
    const py::module_ torch = py::module_::import("torch");
    return std::array{torch.attr("float32").ptr(), torch.attr("float16").ptr(), torch.attr("bfloat16").ptr(),
                      torch.attr("uint8").ptr(), torch.attr("float64").ptr()};
  }();
  const auto found = std::find(kKnown.begin(), kKnown.end(), dtype.ptr());
  if (found == kKnown.end()) throw py::type_error("a kernel got a tensor of a type that it cannot read");
  return Type(found - kKnown.begin());
}

inline py::handle interned(const char* name) { return PyUnicode_InternFromString(name); }

// pybind11's own way makes a bound method and a tuple, and a model reads hundreds of tensors a call.
inline py::object call_method(py::handle object, py::handle name) {
  PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), name.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline Array to_array(py::handle tensor) {
  static const py::handle kShape = interned("shape"), kStride = interned("stride"), kData = interned("data_ptr"),
                          kType = interned("dtype");
  const py::tuple size = tensor.attr(kShape), stride = call_method(tensor, kStride);
  const Index count = PyTuple_GET_SIZE(size.ptr());
  if (count > 4) throw py::value_error("a kernel takes at most four dimensions");
  Array array{nullptr, {1, 1, 1, 1}, {}, to_type(tensor.attr(kType))};
  for (Index axis = 0; axis < count; ++axis) {
    array.size[axis] = PyLong_AsSsize_t(PyTuple_GET_ITEM(size.ptr(), axis));
    array.stride[axis] = PyLong_AsSsize_t(PyTuple_GET_ITEM(stride.ptr(), axis));
  }
  if (array.size[0] > 0) array.data = PyLong_AsVoidPtr(call_method(tensor, kData).ptr());
  if (PyErr_Occurred()) throw py::error_already_set();
  return array;
}

template <class T>
T& member(void* whole, const Fields::Field& field) {
  return *reinterpret_cast<T*>(static_cast<char*>(whole) + field.offset);
}

// An empty tensor stands for an absent array.
inline void fill_arrays(void* whole, const Fields& fields, const py::list& tensors) {
  if (tensors.size() != fields.tensors.size()) throw py::value_error("a kernel got the wrong number of tensors");
  for (size_t i = 0; i < tensors.size(); ++i) member<Array>(whole, fields.tensors[i]) = to_array(tensors[i]);
}

inline void fill_options(void* whole, const Fields& fields, const py::sequence& values) {
  if (values.size() != fields.options.size()) throw py::value_error("a kernel got the wrong number of options");
  for (size_t i = 0; i < fields.options.size(); ++i) {
    const Fields::Field& field = fields.options[i];
    if (field.kind == Fields::Kind::kBool) member<bool>(whole, field) = values[i].cast<bool>();
    if (field.kind == Fields::Kind::kInt) member<int>(whole, field) = values[i].cast<int>();
    if (field.kind == Fields::Kind::kFloat) member<float>(whole, field) = values[i].cast<float>();
    if (field.kind == Fields::Kind::kDouble) member<double>(whole, field) = values[i].cast<double>();
  }
}

template <class Struct>
Struct unpack(const py::list& tensors) {
  Struct filled{};
  fill_arrays(&filled, fields_of<Struct>(), tensors);
  return filled;
}

template <class In>
In unpack(const py::list& tensors, const py::sequence& options) {
  In in = unpack<In>(tensors);
  fill_options(&in, fields_of<In>(), options);
  return in;
}

// A Runner is made from the last argument of a call, and runs the kernel in the context that it describes.
template <class Runner, class Op>
struct Binder {
  using In = typename Op::In;
  using Out = typename Op::Out;
  using Context = typename Runner::Context;

  static void forward(py::module_& module, const char* name, void (*kernel)(const In&, const Out&, const Context&)) {
    module.def(name, [kernel](py::list in, py::list out, py::sequence options, py::object setting) {
      Runner(setting).run(kernel, unpack<In>(in, options), unpack<Out>(out));
    });
  }

  static void backward(py::module_& module, const char* name,
                       void (*kernel)(const In&, const Out&, const Out&, const In&, const Context&)) {
    module.def(name, [kernel](py::list in, py::list out, py::list grad_out, py::list grad_in, py::sequence options,
                              py::object setting) {
      Runner(setting).run(kernel, unpack<In>(in, options), unpack<Out>(out), unpack<Out>(grad_out),
                          unpack<In>(grad_in));
    });
  }
};

}  // namespace pyfuse

// These expect `Runner`, `kernels` and `target` to name a runner, a namespace and a Python module.
#define PYFUSE_BIND_FORWARD(name, Op) Binder<Runner, Op>::forward(target, #name "_forward", &kernels::forward);
#define PYFUSE_BIND_BACKWARD(name, Op) Binder<Runner, Op>::backward(target, #name "_backward", &kernels::backward);
#define PYFUSE_BIND_KERNELS PYFUSE_OPS(PYFUSE_BIND_FORWARD) PYFUSE_OPS_WITH_BACKWARD(PYFUSE_BIND_BACKWARD)
