// A decoder layer's matrices, norms and cache, checked against each other once for `run_layers`.
#pragma once

#include <optional>

#include "python/attention_arguments.h"

namespace prefold {

struct DenseLayer {
  using HeadNorm = std::optional<OwnedNorm>;

  OwnedCache cache;
  OwnedNorm attention_norm;
  OwnedMatrix qkv;
  HeadNorm query_norm, key_norm, value_norm;
  OwnedMatrix output;
  OwnedNorm mlp_norm;
  OwnedMatrix gate_up, down;

  static DenseLayer checked(const OwnedCache& cache, const OwnedNorm& attention_norm, const OwnedMatrix& qkv,
                            const HeadNorm& query_norm, const HeadNorm& key_norm, const HeadNorm& value_norm,
                            const OwnedMatrix& output, const OwnedNorm& mlp_norm, const OwnedMatrix& gate_up,
                            const OwnedMatrix& down) {
    require_blocks(&cache);
    const int hidden = qkv.inputs;
    require(qkv.outputs - output.inputs == 2 * cache.heads * cache.head_size && output.outputs == hidden &&
                gate_up.inputs == hidden && gate_up.outputs == down.inputs && down.outputs == hidden,
            "a layer's matrices", "must fit each other and the cache");
    require(gate_up.gated && !qkv.gated && !output.gated && !down.gated, "gate_up",
            "must be the one gated matrix");
    for (const OwnedMatrix* matrix : {&output, &gate_up, &down})
      require(matrix->packer == qkv.packer, "a layer's matrices", "must be packed for one instruction set");
    for (const OwnedNorm* norm : {&attention_norm, &mlp_norm}) view(norm, hidden);
    for (const HeadNorm* norm : {&query_norm, &key_norm, &value_norm}) view(pointer(*norm), cache.head_size);
    return {cache, attention_norm, qkv, query_norm, key_norm, value_norm, output, mlp_norm, gate_up, down};
  }

  bool has_shape_of(const DenseLayer& other) const { return shape() == other.shape(); }

  void set_norms(CacheWrite& write) const {
    prefold::set_norms(write, cache, pointer(query_norm), pointer(key_norm), pointer(value_norm));
  }

 private:
  static const OwnedNorm* pointer(const HeadNorm& norm) { return norm ? &*norm : nullptr; }

  std::array<int, 6> shape() const {
    return {cache.slots, cache.heads, cache.head_size, qkv.inputs, qkv.outputs, down.inputs};
  }
};

}  // namespace prefold
