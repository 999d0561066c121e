#pragma once

#include <cudnn.h>

#include <cstring>
#include <map>

#include "harness.h"

namespace harness {

/// Any descriptor of cuDNN's backend API: a bag of attributes, each an array.
struct Descriptor {
  using Name = cudnnBackendAttributeName_t;

  bool has(Name name) const { return values.contains(name) || parts.contains(name); }

  template <class T>
  std::vector<T> array(Name name) const {
    rule(values.contains(name), "cuDNN's attribute {} is not set", static_cast<int>(name));
    const std::string& bytes = values.at(name);
    std::vector<T> elements(bytes.size() / sizeof(T));
    std::memcpy(elements.data(), bytes.data(), bytes.size());
    return elements;
  }

  template <class T>
  T value(Name name) const {
    return array<T>(name).at(0);
  }

  bool flag(Name name) const { return has(name) && value<char>(name) != 0; }

  const Descriptor& part(Name name) const {
    rule(parts.contains(name), "cuDNN's attribute {} is not set", static_cast<int>(name));
    return parts.at(name).at(0);
  }

  cudnnBackendDescriptorType_t type;
  bool finalized = false;
  std::map<Name, std::string> values;
  std::map<Name, std::vector<Descriptor>> parts;  ///< the attributes that are descriptors
};

/// Checks the tensors that `addresses` gives by their ids, and takes those passed by value. Returns
/// the work of running the graph's operations one by one.
std::function<void()> interpret(const Descriptor& graph, const std::map<int64_t, void*>& addresses);

}  // namespace harness
