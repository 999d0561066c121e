#pragma once

#include <functional>
#include <initializer_list>
#include <set>
#include <string>
#include <vector>

#include "config/config.h"

// A layout's config keys, as the command line spells them.
namespace sennit::planner {

/// Each is "key=value".
using Overrides = std::vector<std::string>;
using KeyNames = std::set<std::string, std::less<>>;

/// The layout's keys in which `config` differs from any of `bases`, and those of `always`.
Overrides overrides_from(std::initializer_list<const Config*> bases, const Config& config,
                         const KeyNames& always = {});

/// The layout's keys that a search has to leave alone, since `config` has them from `given`.
KeyNames fixed_keys(const Config& config, const Overrides& given);

}  // namespace sennit::planner
