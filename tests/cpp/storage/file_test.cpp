#include "storage/file.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <vector>

#include "catch.h"
#include "storage/checksum.h"
#include "storage/mutation.h"
#include "storage/page_writer.h"
#include "storage/scratch.h"

namespace sennit::testing {
namespace {

using Kind = Mutation::Kind;
using Names = std::vector<std::string>;

void replace_with(const std::string& path, std::string_view contents) {
  Replacement file(path);
  file.append(bytes_of(contents));
  file.commit();
}

TEST_CASE("checksums are XXH3's") {
  CHECK(checksum({}) == 0x2d06800538d394c2U);
  CHECK(checksum(bytes_of("abc")) == 0x78af5f94892f3950U);

  const std::string text(5000, 'x');
  RunningChecksum running;
  for (const std::size_t cut : {0, 1, 300, 4096}) {
    running.add(bytes_of(text).first(cut));
    running.add(bytes_of(text).subspan(cut));
    CHECK(running.take() == checksum(bytes_of(text)));
  }
}

TEST_CASE("a direct file takes writes of any alignment, short ones too") {
  const Scratch scratch;
  PageBuffer buffer;
  const std::span<std::byte> bytes = buffer.take(5 * kDirectAlignment + 7);
  for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<std::byte>(i % 251);
  const std::size_t cut = GENERATE(0, 100, 8192), most = GENERATE(5000, 1 << 20);
  const InterceptMutations intercept([&](Mutation& mutation) {
    mutation.bytes = std::min(mutation.bytes, most);
    return 0;
  });
  File file = File::create_direct(scratch / "file");
  file.write(0, bytes.first(cut));
  file.write(static_cast<std::int64_t>(cut), bytes.subspan(cut));
  file.finish();
  CHECK(std::ranges::equal(bytes_of(contents_of(scratch / "file")), bytes));

  allows_direct_io(scratch / "not/yet");
  CHECK(list_directory(scratch.path()) == Names{"file"});
}

TEST_CASE("parts of any size and place are written in whole pages, and long ones at once") {
  const Scratch scratch;
  PageBuffer buffer;
  const std::span<std::byte> memory = buffer.take(4 * kMiB);
  for (std::size_t i = 0; i < memory.size(); ++i) memory[i] = static_cast<std::byte>(i % 251);
  const std::size_t first = GENERATE(0, 100, 4096, 5000), shift = GENERATE(0, 8);
  std::vector<std::size_t> writes;
  const InterceptMutations intercept([&](Mutation& mutation) {
    if (mutation.kind == Kind::write) writes.push_back(mutation.bytes);
    return 0;
  });
  PageWriter file(scratch / "file");
  std::vector<std::byte> all;
  for (const Bytes part :
       {memory.first(first), memory.subspan(first + shift, 3 * kMiB + 12), memory.first(9)}) {
    file.append(part);
    all.insert(all.end(), part.begin(), part.end());
  }
  const std::vector<std::size_t> before_end = writes;
  file.finish();
  CHECK(std::ranges::equal(bytes_of(contents_of(scratch / "file")), all));
  for (const std::size_t bytes : before_end) CHECK(bytes % kDirectAlignment == 0);
  CHECK((std::ranges::max(before_end) > 2 * kMiB) == (shift == 0));
}

TEST_CASE("a part whose write fails is never counted whole") {
  const Scratch scratch;
  PageBuffer buffer;
  const Bytes part = buffer.take(2 * kMiB).subspan(GENERATE(0, 8), kMiB);
  PageWriter file(scratch / "file");
  const InterceptMutations intercept(
      [](Mutation& mutation) { return mutation.kind == Kind::write ? ENOSPC : 0; });
  std::int64_t given = 0;
  const auto append_twice = [&] {
    while (given < 2 * kMiB) {
      given += kMiB;
      file.append(part);
    }
  };
  CHECK_THROWS_AS(append_twice(), FileError);
  CHECK(file.size() < given);
}

TEST_CASE("a path has one canonical form, before and after it exists") {
  const Scratch scratch;
  make_link(scratch.path(), scratch / "link");
  const std::string before = canonical_path(scratch / "link/a/./b/");
  make_directories(scratch / "a/b");
  CHECK(before == canonical_path(scratch / "a/b"));
}

TEST_CASE("a link is no private directory") {
  const Scratch scratch;
  make_private_directory(scratch / "own");
  make_link(scratch / "own", scratch / "link");
  CHECK(is_own_directory(scratch / "own"));
  CHECK(!is_own_directory(scratch / "link"));
  CHECK_THROWS_AS(make_private_directory(scratch / "link"), FileError);
}

TEST_CASE("short and interrupted writes are carried on") {
  const Scratch scratch;
  int writes = 0;
  const InterceptMutations intercept([&](Mutation& mutation) {
    if (mutation.kind != Kind::write) return 0;
    mutation.bytes = 1;
    return ++writes % 2 == 1 ? EINTR : 0;
  });
  write_file(scratch / "file", bytes_of("sennit"));
  CHECK(writes == 12);
  CHECK(contents_of(scratch / "file") == "sennit");
}

TEST_CASE("a write that makes no progress is an error") {
  const Scratch scratch;
  const InterceptMutations intercept([](Mutation& mutation) { return mutation.bytes = 0; });
  CHECK_THAT(message_of<FileError>([&] { write_file(scratch / "file", bytes_of("x")); }),
             mentions(scratch / "file"));
}

TEST_CASE("what cannot be read is named") {
  const Scratch scratch;
  put(scratch / "short", "abc");
  REQUIRE(::mkfifo((scratch / "pipe").c_str(), 0600) == 0);
  for (const char* name : {"absent", "short", "pipe", "."}) {
    CHECK_THAT(message_of<FileError>([&] { File::open(scratch / name).read_text(1, 3); }),
               mentions(scratch / name));
  }
}

TEST_CASE("a replacement is synced before its rename, and its directory after") {
  const Scratch scratch;
  std::vector<Kind> kinds;
  std::string last;
  const InterceptMutations intercept([&](Mutation& mutation) {
    kinds.push_back(mutation.kind);
    last = mutation.path;
    return 0;
  });
  replace_with(scratch / "file", "new");
  CHECK(kinds ==
        std::vector{Kind::create, Kind::write, Kind::sync, Kind::close, Kind::rename, Kind::sync});
  CHECK(last == scratch.path());
}

TEST_CASE("a replacement that fails leaves the old file, and nothing else") {
  const Kind failing = GENERATE(Kind::create, Kind::write, Kind::sync, Kind::close, Kind::rename);
  const Scratch scratch;
  put(scratch / "file", "old");
  const InterceptMutations intercept([&](Mutation& m) { return m.kind == failing ? EDQUOT : 0; });
  CHECK_THAT(message_of<FileError>([&] { replace_with(scratch / "file", "new"); }),
             mentions(scratch / "file") && mentions("quota"));
  CHECK(contents_of(scratch / "file") == "old");
  CHECK(list_directory(scratch.path()) == Names{"file"});
}

TEST_CASE("directories are made with their parents, and removed without following links") {
  const Scratch scratch;
  make_directories(scratch / "a//b/c/");
  make_directories(scratch / "kept");
  put(scratch / "kept/file", "x");
  REQUIRE(::symlink((scratch / "kept").c_str(), (scratch / "a/b/link").c_str()) == 0);
  CHECK(list_directory(scratch / "a/b") == Names{"c", "link"});
  remove_path(scratch / "a");
  CHECK(list_directory(scratch.path()) == Names{"kept"});
  CHECK(list_directory(scratch / "a").empty());
  CHECK(contents_of(scratch / "kept/file") == "x");
}

}  // namespace
}  // namespace sennit::testing
