// Attention by cuDNN against float64, on a GPU and on the host harness alike.
#include "attention_check.h"
#include "catch.h"

namespace sennit::test {
namespace {

constexpr bool kDeterministic = true;

void check_cudnn(const AttentionCase& a, bool deterministic = false) {
  Rig rig({.deterministic = deterministic});
  check_attention_on(rig, a);
  CHECK_THAT(rig.device->description(), mentions("attention by cuDNN"));
}

TEST_CASE("cuDNN takes each part of attention's contract") {
  const AttentionCase plain{2, 40, 4, 2, 16};
  check_cudnn(plain);
  check_cudnn(plain, kDeterministic);
  check_cudnn({1, 64, 2, 2, 64});
  check_cudnn(plain.with_values(24));
  check_cudnn(plain.in_window(9));
  check_cudnn(plain.with_sinks());
  check_cudnn(plain.capped(1.5));
  check_cudnn(plain.at(13));
  check_cudnn(plain.at(21, 6).in_window(30));
  check_cudnn(plain.at(8).in_window(11).capped(2).with_sinks());
}

TEST_CASE("one graph of cuDNN's takes any number of documents") {
  const AttentionCase plain{2, 40, 4, 2, 16};  // which has four entries
  check_cudnn(plain.packed({40}));
  check_cudnn(plain.packed({25, 15, 40}));
  check_cudnn(plain.packed({25, 15}));
  check_cudnn(plain.packed({25, 15}), kDeterministic);
  check_cudnn(plain.packed({79, 1}));
  check_cudnn(plain.packed({7, 1, 12}));
  check_cudnn(AttentionCase{1, 140, 1, 1, 8}.packed({70, 66, 4}));
  check_cudnn(AttentionCase{1, 200, 1, 1, 8}.packed({30, 50, 60, 20, 40}));
  check_cudnn(AttentionCase{260, 3, 1, 1, 8}.packed({2, 1, 3, 1, 2}));
}

TEST_CASE("the backward pass of documents is ours, since cuDNN's was wrong on a GPU") {
  Rig rig;
  check_attention_on(rig, AttentionCase{2, 40, 4, 2, 16}.packed({25, 15}));
  CHECK_THAT(rig.device->description(), mentions("tensor-core kernel (cuDNN's backward pass"));
}

TEST_CASE("cuDNN's documents combine with the rest of the contract") {
  const AttentionCase packed = AttentionCase{2, 40, 4, 2, 16}.packed({33, 26});
  check_cudnn(packed.in_window(9).with_sinks());
  check_cudnn(packed.with_values(32).capped(2));
  check_cudnn(packed.at(45, 4));
  check_cudnn(packed.at(10).in_window(12).capped(2));
}

}  // namespace
}  // namespace sennit::test
