#pragma once

#include <pybind11/pybind11.h>

namespace flexreduce {

// A hash of which objects are some modules' parameters and children, given each one's `vars`. It is
// taken in every forward. The caller keeps those objects alive, so that no address is used twice.
inline uint64_t fingerprint(const pybind11::list& attributes) {
  constexpr size_t kBatch = 32;
  const auto intern = [](const char* name) {
    return pybind11::reinterpret_steal<pybind11::str>(PyUnicode_InternFromString(name));
  };
  const pybind11::str names[] = {intern("_parameters"), intern("_modules")};
  uint64_t hash = 0;
  const auto mix = [&hash](const void* address) {
    hash = (hash ^ hash >> 29 ^ reinterpret_cast<uintptr_t>(address)) * 0x9E3779B97F4A7C15;
  };
  // The time goes in cache misses. A batch moves through in stages, so that its misses overlap.
  for (size_t start = 0; start < attributes.size(); start += kBatch) {
    const size_t count = std::min(kBatch, attributes.size() - start);
    PyObject* const* owners = &PyList_GET_ITEM(attributes.ptr(), start);
    PyObject* tables[2 * kBatch];
    for (size_t at = 0; at < count; ++at) __builtin_prefetch(owners[at]);
    for (size_t at = 0; at < 2 * count; ++at) {
      tables[at] = PyDict_GetItem(owners[at / 2], names[at % 2].ptr());
      __builtin_prefetch(tables[at]);
    }
    for (size_t at = 0; at < 2 * count; ++at) {
      if (!tables[at] || !PyDict_Check(tables[at])) continue;  // A scripted module's cannot change.
      PyObject *key, *value;
      for (Py_ssize_t next = 0; PyDict_Next(tables[at], &next, &key, &value);) mix(value);
      mix(nullptr);
    }
  }
  return hash;
}

}  // namespace flexreduce
