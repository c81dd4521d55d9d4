#include "gradients/registry.h"

#include <ATen/MemoryOverlap.h>
#include <c10/util/strides.h>

#include <unordered_set>

#include "schedule/fault.h"

namespace flexreduce {
namespace {

bool is_new_or_changed(const Parameter& parameter) {
  return !parameter.is_agreed &&
         (parameter.tensor.requires_grad() || parameter.tensor.grad().defined());
}

size_t layer_of(std::string_view name) {
  const size_t key = name.rfind('.') + 1;  // It is 0 if there is no dot.
  if (name.substr(key) != "weight" && name.substr(key) != "bias") return 0;
  return std::hash<std::string_view>()(name.substr(0, key));
}

}  // namespace

Registry::Registry(const NamedTensors& parameters, Experts experts,
                   std::optional<c10::ScalarType> reduce_dtype)
    : reduce_dtype_(reduce_dtype), experts_(std::move(experts)) {
  for (const auto& [name, tensor] : parameters) {
    Parameter& parameter = (name.empty() ? absent_experts_ : all_).emplace_back(name, tensor);
    if (!name.empty()) by_name_[name] = &parameter;
    give_index(parameter);
  }
}

void Registry::give_index(Parameter& parameter) {
  if (parameter.index < 0) {
    parameter.index = size();
    indexed_.push_back(&parameter);
  }
  parameter.signature = Signature(parameter.tensor);
  parameter.is_agreed = true;
  place_of(parameter.signature.device);
}

void Registry::update(const NamedTensors& parameters) {
  std::unordered_map<const c10::TensorImpl*, Parameter*> by_object;
  for (Parameter& known : all_) by_object[known.tensor.unsafeGetTensorImpl()] = &known;
  std::unordered_set<const c10::TensorImpl*> listed;
  for (const auto& entry : parameters) listed.insert(entry.second.unsafeGetTensorImpl());

  const auto old_names = std::exchange(by_name_, {});
  for (const auto& [name, tensor] : parameters) {
    const auto same_object = by_object.find(tensor.unsafeGetTensorImpl());
    const auto same_name = old_names.find(name);
    Parameter* parameter = nullptr;
    if (same_object != by_object.end()) {
      parameter = same_object->second;
    } else if (same_name != old_names.end() &&
               !listed.count(same_name->second->tensor.unsafeGetTensorImpl())) {
      parameter = same_name->second;
      parameter->tensor = tensor;
    } else {
      parameter = &all_.emplace_back(name, tensor);
    }
    parameter->name = name;
    parameter->presence = Parameter::kInModule;
    by_name_[name] = parameter;
  }
  removed_ids_.clear();
  for (int id = 0; id < static_cast<int>(all_.size()); ++id) {
    Parameter& known = all_[id];
    if (listed.count(known.tensor.unsafeGetTensorImpl())) continue;
    removed_ids_.push_back(id);
    if (known.presence == Parameter::kInModule) known.presence = Parameter::kRemoved;
    while (by_name_.emplace(known.name, &known).first->second != &known) known.name += " (removed)";
  }
}

void Registry::clear_gradients_of_freed() {
  for (int id : removed_ids_) {
    if (all_[id].presence == Parameter::kFreed) all_[id].whole_grad().reset();
  }
}

void Registry::check_signatures() {
  for (size_t index = 0; index < indexed_.size(); ++index) {
    prefetch(index);
    Parameter* const parameter = indexed_[index];
    parameter->is_agreed = !parameter->has_changed();
  }
}

void Registry::copy_overlapping_gradients() {
  std::unordered_set<const void*> addresses;
  for (Parameter& parameter : all_) {
    const at::Tensor& gradient = parameter.grad();
    if (!gradient.defined() || !has_own_memory(gradient) || gradient.numel() == 0) continue;
    if (at::has_internal_overlap(gradient) == at::MemOverlap::Yes ||
        !addresses.insert(gradient.const_data_ptr()).second) {
      parameter.set_grad(gradient.clone());
    }
  }
}

bool Registry::has_new_parameters() const {
  return std::any_of(all_.begin(), all_.end(), is_new_or_changed);
}

const Parameter* Registry::changed_expert() const {
  const auto is_it = [this](const Parameter& parameter) {
    return is_new_or_changed(parameter) && experts_.find(parameter.index);
  };
  const auto found = experts_.any() ? std::find_if(all_.begin(), all_.end(), is_it) : all_.end();
  return found == all_.end() ? nullptr : &*found;
}

void Registry::agree_on_new_parameters(Channel& channel) {
  Bytes mine;
  for (const Parameter& parameter : all_) {
    if (!is_new_or_changed(parameter)) continue;
    mine += parameter.name + '\t' + describe(parameter.tensor) + '\n';
  }
  std::vector<Parameter*> agreed;
  std::optional<Bytes> error;
  for (const std::string& line : split_lines(channel.exchange(Topic::kLines, mine))) {
    const std::string name = line.substr(0, line.rfind('\t'));
    const std::string theirs = line.substr(name.size() + 1);
    const auto found = by_name_.find(name);
    const std::string ours = found == by_name_.end() ? "missing" : describe(found->second->tensor);
    if (ours != theirs) {
      error = c10::str("parameter '", name, "' is ", ours, " on ", channel.ranks.my_name(), " but ",
                       theirs,
                       " on another rank. Add, cast or move it on every rank before the same "
                       "step. This step's gradients are not all averaged");
      break;
    }
    agreed.push_back(found->second);
  }
  if (const auto heard = channel.from_lowest_rank(error)) throw Fault(Fault::kRefused, *heard);
  for (Parameter* parameter : agreed) give_index(*parameter);
}

bool Registry::is_all_on_cpu() const {
  return std::all_of(indexed_.begin(), indexed_.end(), [](const Parameter* parameter) {
    return parameter->signature.device.is_cpu();
  });
}

int Registry::place_of(c10::Device device) {
  const auto place = std::find(devices_.begin(), devices_.end(), device) - devices_.begin();
  if (place == static_cast<int>(devices_.size())) devices_.push_back(device);
  return static_cast<int>(place);
}

std::vector<GradientSpec> Registry::specs() {
  std::vector<GradientSpec> specs;
  for (const Parameter* parameter : indexed_) {
    const Signature& signature = parameter->signature;
    const Expert* const expert = experts_.find(parameter->index);
    const bool is_table = signature.sizes.size() == 2 && signature.strides[1] == 1 &&
                          signature.strides[0] == signature.sizes[1] && !expert &&
                          !c10::isComplexType(signature.dtype) && has_own_memory(parameter->tensor);
    const int partition = expert ? expert->partition : 0;
    specs.push_back(
        {partition << 16 | place_of(signature.device) << 8 | static_cast<int>(signature.dtype),
         signature.real_count, static_cast<int>(c10::elementSize(wire_dtype(signature))),
         is_table ? signature.sizes[0] : 0, layer_of(parameter->name), partition,
         expert ? expert->most_elements : 0});
  }
  return specs;
}

std::string Registry::describe(const at::Tensor& parameter) {
  const Signature signature(parameter);
  std::string text =
      c10::str(c10::getDtypeNames(signature.dtype).first, " ", at::IntArrayRef(signature.sizes));
  if (at::IntArrayRef(signature.strides) !=
      at::IntArrayRef(c10::contiguous_strides(signature.sizes))) {
    text += c10::str(" with strides ", at::IntArrayRef(signature.strides));
  }
  text += c10::str(describe_shard(parameter), " on ", signature.device.type());
  const int place = place_of(signature.device);
  return place == 0 ? text : c10::str(text, " (the rank's device number ", place + 1, ")");
}

}  // namespace flexreduce
