// A collective of int8 codes is three instructions in a row. This holds them to each other, and
// puts the exact collective that they stand for in their place, for the other checks of values:
//
//     encode_int8 a, all_gather, decode_int8 -> b    ->    all_gather a -> b
//     encode_int8 a, all_to_all, decode_int8 -> b    ->    reduce_scatter a -> b

#include <algorithm>

#include "core/int8.h"
#include "program/verifier/checks.h"

namespace sennit::verifier {
namespace {

bool are_same_bytes(const Operand& a, const Operand& b) {
  return a.buffer == b.buffer && a.view.offset == b.view.offset && a.view.bytes() == b.view.bytes();
}

/// Whether each of so many rows of `codes` has the blocks of `values`.
bool are_codes_of(const Operand& codes, const Operand& values, std::int64_t rows) {
  const std::int64_t elements = values.view.shape.size();
  return elements % Int8Block::kElements == 0 &&
         codes.view.shape ==
             Shape{DType::i32, rows, elements / Int8Block::kElements * Int8Block::kWords};
}

/// Whether the ranks are a level across nodes of the group's shards or replicas.
bool crosses_nodes(const Subject& subject, const std::vector<int>& ranks, int group) {
  if (group < 0) return false;
  const ParameterGroup& declared = subject.compiler.groups.all[group];
  return ranks == subject.levels(declared.sharded_over, {}).back().ranks ||
         ranks == subject.levels(declared.replicated_over, {}).back().ranks;
}

/// The instruction that follows one, or -1.
int next_after(const Subject& subject, int index) {
  if (index < 0) return -1;
  while (++index < subject.length()) {
    if (!is_poison(subject.program.instructions[index])) return index;
  }
  return -1;
}

void check_compression(const Subject& subject, int encode, int send, int decode) {
  const Layout& layout = subject.compiler.layout;
  const std::vector<Instruction>& all = subject.program.instructions;
  if (decode < 0 || !is(all[decode], ops::decode_int8) ||
      !(is(all[send], Transfer::all_gather) || is(all[send], Transfer::all_to_all))) {
    subject.reject(encode, "makes codes that are not sent and decoded");
  }
  const Instruction& transfer = all[send];
  const std::vector<Operand>&encoded = all[encode].operands, &decoded = all[decode].operands;
  const std::vector<int>& ranks = subject.ranks_of(transfer);
  const std::int64_t terms = is(transfer, Transfer::all_to_all) ? std::ssize(ranks) : 1;
  if (!are_same_bytes(encoded[1], transfer.operands[0]) ||
      !are_same_bytes(transfer.operands[1], decoded[0]) ||
      !are_codes_of(encoded[1], encoded[0], 1) || !are_codes_of(decoded[0], decoded[1], terms)) {
    subject.reject(send, "does not carry the codes of the values around it");
  }
  if (layout.compression == Compression::none ||
      !crosses_nodes(subject, ranks, subject.group_of(encoded[0]))) {
    subject.reject(send, "rounds values to int8 where the config does not ask for that");
  }
  const Role role = subject.buffer_of(decoded[1]).role;
  if (role != Role::window && role != Role::gradients) {
    subject.reject(decode, "rounds the state that the next step starts from");
  }
}

}  // namespace

std::optional<Program> without_compression(const Subject& subject) {
  std::optional<Program> exact;
  for (int index = 0; index < subject.length(); ++index) {
    if (is(subject.program.instructions[index], ops::decode_int8)) {
      subject.reject(index, "decodes what no transfer has brought");
    }
    if (!is(subject.program.instructions[index], ops::encode_int8)) continue;
    const int first = index, send = next_after(subject, first);
    index = next_after(subject, send);
    check_compression(subject, first, send, index);
    if (!exact) exact = subject.program;
    Instruction &encode = exact->instructions[first], &transfer = exact->instructions[send],
                &decode = exact->instructions[index];
    if (is(transfer, Transfer::all_to_all)) transfer.action = Transfer::reduce_scatter;
    transfer.operands = {encode.operands[0], decode.operands[1]};
    encode = decode = {Hold{}};
  }
  return exact;
}

}  // namespace sennit::verifier
