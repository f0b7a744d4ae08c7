// Transposes the scales of a strided batch to column-major order within each expert. Unused rows are skipped.
#pragma once

#include "moe/ops/notify.hpp"

namespace tokenferry::moe {

struct ScaleColumns {
  uint32_t* out;  // [L, words, stride]; null if the scales stay row-major
  bool is_ue8m0;  // each word packs the exponents of four scales instead of holding one scale

  TOKENFERRY_HD int32_t get_word_count(int32_t blocks) const { return is_ue8m0 ? (blocks + 3) / 4 : blocks; }

  // `scales` is [L * stride, blocks], and must have arrived completely.
  template <class Round>
  TOKENFERRY_HD void fill(Round& round, const uint32_t* scales, int32_t blocks, int64_t stride) const {
    const Offsets offsets(round);
    const int32_t* experts = round.context.placement.get_experts(round.rank);
    const int32_t count = get_word_count(blocks);
    // A CPU thread processes a whole expert, whose scales then stay cached. A warp processes one column.
    const int32_t subgroups_per_expert = Round::kOnHost ? 1 : count;
    round.executor.for_each_subgroup(
        int64_t{round.context.placement.get_expert_count(round.rank)} * subgroups_per_expert, count,
        [=, self = *this](auto subgroup, int64_t i) {
          const int64_t local = i / subgroups_per_expert;
          const int64_t first = i % subgroups_per_expert;
          const int32_t rows = offsets.get_total(experts[local]);
          if (rows == 0) return;
          subgroup.for_each_2d(first, first + count / subgroups_per_expert, rows,
                               [=](int64_t word, int32_t row) {
                                 self.out[(local * count + word) * stride + row] =
                                     self.get_word(scales + (local * stride + row) * blocks, blocks, word);
                               });
        });
  }

 private:
  TOKENFERRY_HD uint32_t get_word(const uint32_t* row, int32_t blocks, int64_t word) const {
    if (!is_ue8m0) return row[word];
    uint32_t packed = 0;
    for (int32_t i = 0; i < 4; ++i) {
      if (4 * word + i < blocks) packed |= (row[4 * word + i] >> 23 & 0xff) << 8 * i;
    }
    return packed;
  }
};

}  // namespace tokenferry::moe
