// What happens to one element. The CPU and CUDA kernels both compile this.
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/macros/Macros.h>
#include <c10/util/BFloat16.h>
#include <c10/util/Exception.h>
#include <c10/util/Half.h>

#include <type_traits>

namespace flexreduce {

// The type that arithmetic on these element types is done in.
template <class... Types>
using Math = std::conditional_t<(std::is_same_v<Types, double> || ...), double, float>;

// Scales before it narrows, so that a value too large for `To` survives if its share fits.
template <class To, class From>
C10_HOST_DEVICE inline To scaled(From value, Math<From, To> scale) {
  const Math<From, To> product =
      static_cast<Math<From, To>>(static_cast<Math<From>>(value)) * scale;
  return static_cast<To>(static_cast<Math<To>>(product));
}

// Calls `visit` with a value of the C++ type that `dtype` names.
template <class Visit>
void visit_element_type(c10::ScalarType dtype, Visit&& visit) {
  switch (dtype) {
    case c10::ScalarType::Double:
      return visit(double{});
    case c10::ScalarType::Float:
      return visit(float{});
    case c10::ScalarType::BFloat16:
      return visit(c10::BFloat16{});
    case c10::ScalarType::Half:
      return visit(c10::Half{});
    default:
      TORCH_CHECK(false, "flexreduce reduces float64, float32, bfloat16 and float16, not ", dtype);
  }
}

template <class Visit>
void visit_element_types(c10::ScalarType from, c10::ScalarType to, Visit&& visit) {
  visit_element_type(from, [&](auto source) {
    visit_element_type(to, [&](auto target) { visit(source, target); });
  });
}

}  // namespace flexreduce
