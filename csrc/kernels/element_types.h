// From a dtype to the C++ type of its elements.
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/util/Exception.h>

#include "kernels/element.h"

namespace flexreduce {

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
