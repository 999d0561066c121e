#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// The steps under a run directory. One rank alone calls the functions that change them.
namespace sennit {

std::string step_directory(const std::string& run_dir, std::int64_t step);
std::string manifest_path(const std::string& directory);

/// A step's number, if `text` is nothing but its digits.
std::optional<std::int64_t> parse_step(std::string_view text);

/// Those with a manifest, the newest first.
std::vector<std::int64_t> committed_steps(const std::string& run_dir);

/// Makes a step's directory ready for a save, and returns the prefix for the names of its files.
/// A committed save of the same step stays whole beside them, until its manifest is replaced.
std::string begin_step(const std::string& directory);

/// Remove the files of one save, or all but those and the manifest.
void remove_save(const std::string& directory, const std::string& prefix);
void remove_other_saves(const std::string& directory, const std::string& prefix);

/// Renames the committed steps after `step`, which a resume passed over, out of later ones' sight.
void set_aside_newer_steps(const std::string& run_dir, std::int64_t step);

/// Removes the steps that were never committed, and all but the newest `keep` of the others.
void remove_old_steps(const std::string& run_dir, std::optional<int> keep);

}  // namespace sennit
