#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

namespace sennit {

/// A system call that changes what is on disk, or how durable it is.
struct Mutation {
  enum class Kind : std::uint8_t { create, write, sync, close, rename, remove, make_directory };

  Kind kind;
  const std::string& path;
  std::size_t bytes = 0;  ///< of a write
};

/// While it lives, `hook` sees every mutation of every thread before it happens. It returns an
/// errno to fail the call with, or 0, and may lower `bytes` to cut a write short. This is how tests
/// fail each operation in turn.
class InterceptMutations {
 public:
  using Hook = std::function<int(Mutation&)>;

  explicit InterceptMutations(Hook hook);
  ~InterceptMutations();
  InterceptMutations(const InterceptMutations&) = delete;
  InterceptMutations& operator=(const InterceptMutations&) = delete;

 private:
  Hook hook_;
};

/// The one way to the disk. Returns what `call` does: on failure -1, with errno set.
std::int64_t mutate(Mutation mutation, const std::function<std::int64_t(const Mutation&)>& call);

}  // namespace sennit
