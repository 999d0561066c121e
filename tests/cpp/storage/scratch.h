#pragma once

#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>
#include <string_view>

#include "mutated.h"
#include "storage/file.h"

// What the tests of storage, data and checkpoints share.
namespace sennit::testing {

/// A directory that lasts as long as a test.
class Scratch {
 public:
  Scratch() {
    // The tests sync thousands of times, which takes no time in memory.
    const char* base = std::getenv("TMPDIR");
    if (base == nullptr) base = ::access("/dev/shm", W_OK) == 0 ? "/dev/shm" : "/tmp";
    path_ = fmt::format("{}/sennit-test-XXXXXX", base);
    if (::mkdtemp(path_.data()) == nullptr) fail("cannot create {}", path_);
  }
  ~Scratch() {
    try {
      remove_path(path_);
    } catch (const FileError& error) {
      std::fputs(error.what(), stderr);
    }
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  const std::string& path() const { return path_; }
  std::string operator/(std::string_view name) const { return fmt::format("{}/{}", path_, name); }

 private:
  std::string path_;
};

inline std::string contents_of(const std::string& path) {
  const File file = File::open(path);
  return file.read_text(0, file.size());
}

/// Unlike `write_file`, it does not wait for the disk.
inline void put(const std::string& path, std::string_view contents) {
  remove_path(path);
  File::create(path).write(0, bytes_of(contents));
}

inline void flip_bit(const std::string& path, std::int64_t byte, int bit = 0) {
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  const int value = file.seekg(byte).get();
  if (!file.seekp(byte).put(static_cast<char>(value ^ 1 << bit)).flush()) {
    fail("cannot change byte {} of {}", byte, path);
  }
}

template <class T>
std::string raw(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

}  // namespace sennit::testing
