#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "catch.h"
#include "config/load.h"

/// The least that a config must say, on lines 1 to 5.
inline const std::string kLeast = "data:\n  seq_len: 16\ntrain:\n  steps: 10\n  global_batch: 8\n";

/// A temporary folder of config files.
class Configs {
 public:
  Configs() : folder_(std::filesystem::temp_directory_path() / "sennit-config-XXXXXX") {
    REQUIRE(mkdtemp(folder_.data()) != nullptr);
  }
  Configs(const Configs&) = delete;
  Configs& operator=(const Configs&) = delete;
  ~Configs() {
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }

  std::string write(const std::string& name, const std::string& text) const {
    const std::filesystem::path path = folder_ + '/' + name;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path, std::ios::binary) << text;
    return path;
  }

  sennit::Config load(const std::string& text,
                      const std::vector<std::string>& overrides = {}) const {
    return sennit::load_config(write("run.yaml", text), overrides);
  }

  std::string refusal(const std::string& text,
                      const std::vector<std::string>& overrides = {}) const {
    return message_of([&] { load(text, overrides); });
  }

 private:
  std::string folder_;
};
