#pragma once

#include <pybind11/pybind11.h>

namespace flexreduce {

// A hash of which objects are these modules' parameters and children. It is cheap enough to take in
// every forward. The caller keeps those objects alive, so that no address is used twice.
inline uint64_t fingerprint(const pybind11::list& modules) {
  const pybind11::str tables[] = {"_parameters", "_modules"};
  uint64_t hash = 0;
  const auto mix = [&hash](const void* address) {
    hash = (hash ^ hash >> 29 ^ reinterpret_cast<uintptr_t>(address)) * 0x9E3779B97F4A7C15;
  };
  for (const pybind11::handle module : modules) {
    for (const pybind11::str& name : tables) {
      const pybind11::object table = module.attr(name);
      if (!PyDict_Check(table.ptr())) continue;  // A scripted module's cannot change.
      PyObject *key, *value;
      for (Py_ssize_t at = 0; PyDict_Next(table.ptr(), &at, &key, &value);) mix(value);
      mix(nullptr);
    }
  }
  return hash;
}

}  // namespace flexreduce
