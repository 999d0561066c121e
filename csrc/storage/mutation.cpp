#include "storage/mutation.h"

#include <atomic>
#include <cerrno>
#include <utility>

#include "core/error.h"
#include "core/progress.h"

namespace sennit {
namespace {

std::atomic<const InterceptMutations::Hook*> active_hook = nullptr;

}  // namespace

InterceptMutations::InterceptMutations(Hook hook) : hook_(std::move(hook)) {
  expect(active_hook == nullptr, "one hook at a time intercepts mutations");
  active_hook = &hook_;
}

InterceptMutations::~InterceptMutations() { active_hook = nullptr; }

std::int64_t mutate(Mutation mutation, const std::function<std::int64_t(const Mutation&)>& call) {
  for (;;) {
    const auto* hook = active_hook.load();
    const int injected = hook != nullptr ? (*hook)(mutation) : 0;
    const std::int64_t result = injected != 0 ? -1 : call(mutation);
    ++host_progress;
    if (injected != 0) errno = injected;
    // An interrupted close has released its descriptor, which another thread may hold by now.
    if (result >= 0 || errno != EINTR || mutation.kind == Mutation::Kind::close) return result;
  }
}

}  // namespace sennit
