#include "storage/file.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <optional>
#include <system_error>
#include <utility>

#include "core/progress.h"
#include "storage/mutation.h"

namespace sennit {
namespace {

using Kind = Mutation::Kind;

int open_descriptor(const std::string& path, int flags) {
  for (;;) {
    const int descriptor = ::open(path.c_str(), flags | O_CLOEXEC);
    if (descriptor >= 0) return descriptor;
    if (errno != EINTR) cannot("open", path);
  }
}

struct stat status_of(int descriptor, const std::string& path) {
  struct stat status = {};
  if (::fstat(descriptor, &status) != 0) cannot("inspect", path);
  return status;
}

/// The mode of `path` itself, not of what it links to.
std::optional<mode_t> mode_of(const std::string& path) {
  struct stat status = {};
  if (::lstat(path.c_str(), &status) == 0) return status.st_mode;
  if (errno != ENOENT && errno != ENOTDIR) cannot("look up", path);
  return std::nullopt;
}

std::string parent_of(const std::string& path) {
  const std::size_t slash = path.find_last_of('/', path.find_last_not_of('/'));
  return slash == std::string::npos ? "." : path.substr(0, std::max<std::size_t>(slash, 1));
}

}  // namespace

void cannot(std::string_view verb, const std::string& path, int code) {
  throw FileError(
      fmt::format("cannot {} {}: {}", verb, path, std::generic_category().message(code)), code);
}

File::File(std::string path, int descriptor) : path_(std::move(path)), descriptor_(descriptor) {}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)),
      descriptor_(std::exchange(other.descriptor_, -1)),
      may_be_direct_(other.may_be_direct_),
      is_direct_(other.is_direct_) {}

File& File::operator=(File&& other) noexcept {
  std::swap(path_, other.path_);
  std::swap(descriptor_, other.descriptor_);
  std::swap(may_be_direct_, other.may_be_direct_);
  std::swap(is_direct_, other.is_direct_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

File File::open(const std::string& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  File file(path, open_descriptor(path, O_RDONLY | O_NONBLOCK));
  if (!S_ISREG(status_of(file.descriptor_, path).st_mode)) {
    throw FileError(fmt::format("cannot read {}: it is not a regular file", path), EINVAL);
  }
  if (::fcntl(file.descriptor_, F_SETFL, 0) != 0) cannot("open", path);
  return file;
}

File File::open_input(const std::string& path, std::string_view remedy) {
  try {
    return open(path);
  } catch (const FileError& error) {
    refuse("{}; {}", error.what(), remedy);
  }
}

File File::create(const std::string& path) {
  const std::int64_t descriptor = mutate({Kind::create, path}, [&](const Mutation&) {
    return ::open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
  });
  if (descriptor < 0) cannot("create", path);
  return {path, static_cast<int>(descriptor)};
}

File File::create_direct(const std::string& path) {
  File file = create(path);
  file.may_be_direct_ = file.set_direct(true);
  return file;
}

File File::create_unnamed(const std::string& directory) {
  int descriptor = ::open(directory.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
  if (descriptor < 0) {  // network file systems have no files without names
    std::string name = directory + "/.sennit-XXXXXX";
    descriptor = ::mkostemp(name.data(), O_CLOEXEC);
    if (descriptor < 0) cannot("create a file in", directory);
    ::unlink(name.c_str());
  }
  return {"a file in " + directory, descriptor};
}

bool File::set_direct(bool direct) {
  if (direct != is_direct_ && ::fcntl(descriptor_, F_SETFL, direct ? O_DIRECT : 0) != 0) {
    return false;
  }
  is_direct_ = direct;
  return true;
}

std::int64_t File::size() const { return status_of(descriptor_, path_).st_size; }

void File::read(std::int64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = ::pread(descriptor_, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) cannot("read", path_);
    if (count == 0) {
      throw FileError(fmt::format("cannot read {}: it ends before byte {}", path_, offset),
                      ENODATA);
    }
    ++host_progress;
    offset += count;
    bytes = bytes.subspan(count);
  }
}

std::string File::read_text(std::int64_t offset, std::int64_t size) const {
  std::string text(size, '\0');
  read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

void File::write(std::int64_t offset, Bytes bytes) {
  while (!bytes.empty()) {
    const std::int64_t count = mutate({Kind::write, path_, bytes.size()}, [&](const Mutation& m) {
      const std::size_t pages = m.bytes - m.bytes % kDirectAlignment;
      const std::uintptr_t both = reinterpret_cast<std::uintptr_t>(bytes.data()) | offset;
      if (may_be_direct_ && pages > 0 && both % kDirectAlignment == 0 && set_direct(true)) {
        // Some devices ask for more alignment, and some memory cannot be pinned.
        const ssize_t written = ::pwrite(descriptor_, bytes.data(), pages, offset);
        if (written >= 0 || (errno != EINVAL && errno != EFAULT)) return written;
      }
      return set_direct(false) ? ::pwrite(descriptor_, bytes.data(), m.bytes, offset) : -1;
    });
    if (count <= 0) cannot("write", path_, count < 0 ? errno : ENOSPC);
    offset += count;
    bytes = bytes.subspan(count);
  }
}

void File::finish() {
  if (mutate({Kind::sync, path_}, [&](const Mutation&) { return ::fsync(descriptor_); }) != 0) {
    cannot("sync", path_);
  }
  const auto close = [&](const Mutation&) { return ::close(std::exchange(descriptor_, -1)); };
  if (mutate({Kind::close, path_}, close) != 0 && errno != EINTR) cannot("close", path_);
}

Replacement::Replacement(const std::string& path)
    : path_(path), file_(File::create(path + ".partial")) {}

Replacement::~Replacement() {
  if (renamed_) return;
  // If this fails too, the next replacement takes the leftover's place.
  mutate({Kind::remove, file_.path()}, [](const Mutation& m) { return ::unlink(m.path.c_str()); });
}

void Replacement::append(Bytes bytes) {
  file_.write(size_, bytes);
  size_ += std::ssize(bytes);
}

void Replacement::commit() {
  file_.finish();
  rename_path(file_.path(), path_);
  renamed_ = true;
  sync_directory(parent_of(path_));
}

MemoryMap::MemoryMap(const File& file)
    : size_(file.size()),
      address_(::mmap(nullptr, size_, PROT_READ, MAP_SHARED, file.descriptor_, 0)) {
  if (address_ == MAP_FAILED) cannot("map", file.path());
}

MemoryMap::~MemoryMap() { ::munmap(address_, size_); }

std::string nearest_existing(const std::string& path) {
  std::string directory = path;
  while (::access(directory.c_str(), F_OK) != 0 && parent_of(directory) != directory) {
    directory = parent_of(directory);
  }
  return directory;
}

bool allows_direct_io(const std::string& path) {
  try {
    return File::create_unnamed(nearest_existing(path)).set_direct(true);
  } catch (const FileError&) {
    return true;  // where nothing can be written, the first save will say so
  }
}

void write_file(const std::string& path, Bytes bytes) {
  File file = File::create(path);
  file.write(0, bytes);
  file.finish();
}

void replace_file(const std::string& path, Bytes bytes) {
  Replacement file(path);
  file.append(bytes);
  file.commit();
}

bool path_exists(const std::string& path) { return mode_of(path).has_value(); }

bool is_symbolic_link(const std::string& path) { return S_ISLNK(mode_of(path).value_or(0)); }

bool is_own_directory(const std::string& path) {
  struct stat status = {};
  return ::lstat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode) &&
         status.st_uid == ::geteuid();
}

std::string canonical_path(const std::string& path) {
  std::array<char, PATH_MAX> resolved{};
  if (::realpath(path.c_str(), resolved.data()) != nullptr) return resolved.data();
  const std::string parent = parent_of(path);
  if (parent == path) cannot("look up", path);
  const std::string trimmed = path.substr(0, path.find_last_not_of('/') + 1);
  const std::string name = trimmed.substr(trimmed.rfind('/') + 1), above = canonical_path(parent);
  if (name == "." || name == "..") return name == "." ? above : parent_of(above);
  return fmt::format("{}/{}", above == "/" ? "" : above, name);
}

std::vector<std::string> list_directory(const std::string& path) {
  const auto close = [](DIR* stream) { ::closedir(stream); };
  const std::unique_ptr<DIR, decltype(close)> stream(::opendir(path.c_str()), close);
  if (!stream && (errno == ENOENT || errno == ENOTDIR)) return {};
  if (!stream) cannot("list", path);

  std::vector<std::string> names;
  for (;;) {
    errno = 0;
    const dirent* entry = ::readdir(stream.get());
    if (entry == nullptr) break;
    const std::string_view name = entry->d_name;
    if (name != "." && name != "..") names.emplace_back(name);
  }
  if (errno != 0) cannot("list", path);
  std::sort(names.begin(), names.end());
  return names;
}

void make_directories(const std::string& path) {
  if (path_exists(path)) return;
  const std::string parent = parent_of(path);
  if (parent != path) make_directories(parent);
  const auto make = [&](const Mutation&) { return ::mkdir(path.c_str(), 0777); };
  if (mutate({Kind::make_directory, path}, make) != 0 && errno != EEXIST) cannot("create", path);
  sync_directory(parent);
}

void make_private_directory(const std::string& path) {
  if (is_own_directory(path)) return;
  make_directories(parent_of(path));
  const auto make = [&](const Mutation&) { return ::mkdir(path.c_str(), 0700); };
  if (mutate({Kind::make_directory, path}, make) != 0) cannot("create", path);
  sync_directory(parent_of(path));
}

void make_link(const std::string& target, const std::string& path) {
  const auto link = [&](const Mutation&) { return ::symlink(target.c_str(), path.c_str()); };
  if (mutate({Kind::create, path}, link) != 0) cannot("create", path);
}

void sync_directory(const std::string& path) {
  const File directory(path, open_descriptor(path, O_RDONLY | O_DIRECTORY));
  const auto sync = [&](const Mutation&) { return ::fsync(directory.descriptor_); };
  // EINVAL comes from file systems that have no such operation.
  if (mutate({Kind::sync, path}, sync) != 0 && errno != EINVAL) cannot("sync", path);
}

void rename_path(const std::string& from, const std::string& to) {
  const auto rename = [&](const Mutation&) { return std::rename(from.c_str(), to.c_str()); };
  if (mutate({Kind::rename, from}, rename) != 0) {
    const int code = errno;
    cannot("rename", from + " to " + to, code);
  }
}

void remove_path(const std::string& path) {
  const std::optional<mode_t> mode = mode_of(path);
  if (!mode) return;
  if (S_ISDIR(*mode)) {
    for (const auto& name : list_directory(path)) remove_path(fmt::format("{}/{}", path, name));
  }
  const auto remove = [&](const Mutation&) { return std::remove(path.c_str()); };
  if (mutate({Kind::remove, path}, remove) != 0 && errno != ENOENT) cannot("remove", path);
}

}  // namespace sennit
