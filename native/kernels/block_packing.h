// Packs a quantised matrix, and changes no weight: its bias, any order of its inputs, and then its panels.
//
// A place is a column of codes, counting any padding. A panel is slabs of 256 places, each with its own
// scales and offsets and then its runs of codes.
#pragma once

#include "kernels/block_codes.h"
#include "kernels/packing.h"

namespace prefold::PREFOLD_ISA {

constexpr int kGroupRuns = kGroup / kRun;
// Blocks are padded to a multiple of this, with inputs of zero.
constexpr int kLeastBlock = 16;

// A slab's values or factors, as [kSlab >> shift][kPanel]. One that covers more places is repeated.
struct SlabNumbers {
  Number type;
  int places;  // that each of the checkpoint's numbers covers
  int shift, start;

  SlabNumbers(Number number, int covered, int first_byte)
      : type(number),
        places(covered),
        shift(std::countr_zero(static_cast<unsigned>(covered | kSlab))),
        start(first_byte) {}

  int end() const { return start + (kSlab >> shift) * kPanel * size_of(type); }
};

struct SlabScales {
  SlabNumbers values, factors;

  SlabScales(const ScaleTypes& types, int block_places, int row_places, int start)
      : values(types.values, block_places, start),
        factors(types.factors,
                types.factors == Number::none || int64_t{block_places} * types.span >= row_places
                    ? round_up(row_places, kSlab)
                    : block_places * types.span,
                values.end()) {}
};

struct PackedBlocks : Panels {
  const Blocks& blocks;
  int inputs, block_places;
  SlabScales scales, offsets;
  int header_bytes, group_bytes;  // a slab's scales and offsets, and a group's codes

  PREFOLD_NOINLINE explicit PackedBlocks(const Matrix& matrix)
      : Panels(matrix, places_of(matrix)),
        blocks(*matrix.blocks),
        inputs(matrix.inputs),
        block_places(block_places_of(matrix)),
        scales(blocks.scales, block_places, places, 0),
        offsets(blocks.offsets, block_places, places, scales.factors.end()),
        header_bytes(round_up(offsets.factors.end(), sizeof(Bits))),
        group_bytes(kGroup * kPanel * stored_bits(blocks.levels.bits) / 8) {
    if (start && order_bytes()) order = reinterpret_cast<int32_t*>(start + bias_bytes());
  }

  bool is_padded() const { return places != inputs; }
  size_t order_bytes() const {
    return blocks.reordered || is_padded() ? sizeof(int32_t) * groups * kGroup : 0;
  }
  // Of a panel's first groups.
  size_t bytes_of(int count) const {
    return size_t{1} * ceil_div(count, kSlabGroups) * header_bytes + size_t{1} * count * group_bytes;
  }
  size_t bytes() const { return bias_bytes() + order_bytes() + panels * bytes_of(groups); }
  // The slab that starts at this group.
  std::byte* slab(int panel, int group) const {
    return start + bias_bytes() + order_bytes() + panel * bytes_of(groups) + bytes_of(group);
  }

  // The column of the checkpoint's codes at a place, or -1.
  int column_at(int place) const {
    const int within = place % block_places;
    return place < places && within < blocks.size ? place / block_places * blocks.size + within : -1;
  }

  // Whole bytes are stored as `dot_bytes` reads them, less 128.
  uint32_t flipped_bits() const {
    const bool flips = blocks.levels.kind == Levels::integers && stored_bits(blocks.levels.bits) == 8;
    return flips ? each_byte(128 ^ kByteOffset) : 0;
  }

 private:
  static int block_places_of(const Matrix& matrix) {
    return round_up(matrix.blocks->size, matrix.blocks->size < matrix.inputs ? kLeastBlock : kSlab);
  }

  static int places_of(const Matrix& matrix) {
    return matrix.inputs +
           (matrix.inputs - 1) / matrix.blocks->size * (block_places_of(matrix) - matrix.blocks->size);
  }
};

// Eight codes of a stream as eight bytes. The halves move apart, then the quarters, then the eighths.
template <int kBits>
PREFOLD_INLINE uint64_t spread(uint64_t stream) {
  constexpr uint64_t kFour = (1ull << 4 * kBits) - 1, kTwo = ((1ull << 2 * kBits) - 1) * 0x100000001,
                     kOne = ((1ull << kBits) - 1) * 0x1000100010001;
  stream = (stream & kFour) | (stream >> 4 * kBits & kFour) << 32;
  stream = (stream & kTwo) | (stream >> 2 * kBits & kTwo) << 16;
  return (stream & kOne) | (stream >> kBits & kOne) << 8;
}

// A row's codes at `count` places from `first`, a byte for each. Padding is left as it is.
inline void unpack_codes(const PackedBlocks& packed, const uint8_t* stream, int first, int count,
                         uint8_t* out) {
  const int bits = packed.blocks.levels.bits;
  int k = 0;
  if (!packed.is_padded()) {
    with_constant<8>(bits, [&](auto width) {
      // A read of eight bytes must end within the row.
      for (const int end = std::min(count, packed.inputs - first - 64 / width()); k < end; k += 8)
        write(out + k, spread<width()>(read<uint64_t>(stream + (first + k) / 8 * width())));
    });
  }
  for (; k < count; ++k) {
    const int column = packed.is_padded() ? packed.column_at(first + k) : first + k;
    if (column < 0 || column >= packed.inputs) continue;
    const int bit = column * bits, pair = stream[bit / 8] | stream[(bit + bits - 1) / 8] << 8;
    out[k] = static_cast<uint8_t>(pair >> bit % 8 & ((1 << bits) - 1));
  }
}

// Packs a slab's values or factors. `rows` has a null for a column of padding.
PREFOLD_NOINLINE inline void pack_numbers(const SlabNumbers& numbers, const uint8_t* const* rows, int first,
                                          int end, std::byte* slab) {
  if (numbers.type == Number::none) return;
  with_constant<4>(size_of(numbers.type), [&](auto size) {
    for (int index = 0, place = first; place < end; ++index, place += 1 << numbers.shift) {
      std::byte* to = slab + numbers.start + index * kPanel * size();
      const int from = place / numbers.places * size();
      for (int column = 0; column < kPanel; ++column) {
        if (rows[column]) std::memcpy(to + column * size(), rows[column] + from, size());
      }
    }
  });
}

inline void pack_slab(const PackedBlocks& packed, const BlockRow* rows, int group, std::byte* slab) {
  const int groups = std::min(kSlabGroups, packed.groups - group), first = group * kGroup;
  std::memset(slab, 0, packed.bytes_of(groups));
  const auto pack_each = [&](const SlabNumbers& numbers, const auto& start_of) {
    const uint8_t* starts[kPanel];
    std::transform(rows, rows + kPanel, starts, start_of);
    pack_numbers(numbers, starts, first, std::min(first + kSlab, packed.places), slab);
  };
  pack_each(packed.scales.values, [](const BlockRow& row) { return row.scales.values; });
  pack_each(packed.scales.factors, [](const BlockRow& row) { return row.scales.factors; });
  pack_each(packed.offsets.values, [](const BlockRow& row) { return row.offsets.values; });
  pack_each(packed.offsets.factors, [](const BlockRow& row) { return row.offsets.factors; });

  uint32_t steps[kSlab / kStep][kPanel];
  for (int column = 0; column < kPanel; ++column) {
    uint8_t codes[kSlab] = {};
    if (rows[column].codes) unpack_codes(packed, rows[column].codes, first, groups * kGroup, codes);
    if (packed.blocks.levels.kind == Levels::e4m3) {
      for (uint8_t& code : codes) code = (code & 127) == 127 ? 0 : code;
    }
    for (int step = 0; step < kSlab / kStep; ++step)
      steps[step][column] = read<uint32_t>(codes + step * kStep);
  }
  const uint32_t flipped = packed.flipped_bits();
  with_run(packed.blocks.levels, [&]<class R>(std::type_identity<R>) {
    auto* runs = reinterpret_cast<R*>(slab + packed.header_bytes);
    for (int run = 0; run < groups * kGroupRuns; ++run) {
      for (int v = 0; v < kTileVectors; ++v) {
        PREFOLD_UNROLL
        for (int step = 0; step < kRunSteps; ++step)
          runs[run].put(step, v, read<Bits>(steps[run * kRunSteps + step] + v * kLanes) ^ flipped);
      }
    }
  });
}

inline void pack_blocks(ThreadPool& pool, const BlockSource& source, const Matrix& matrix) {
  const PackedBlocks packed(matrix);
  for (int place = 0; packed.order && place < packed.groups * kGroup; ++place) {
    const int column = packed.column_at(place);
    write<int32_t>(packed.start + packed.bias_bytes() + place * sizeof(int32_t),
                   column >= 0 && source.order ? source.order[column] : column);
  }
  pool.run(packed.panels, [&](int panel, int) {
    BlockRow rows[kPanel];
    const auto numbers = packed.begin_panel(panel, source.bias);
    for (int column = 0; column < kPanel; ++column)
      rows[column] = numbers[column] < 0 ? BlockRow{} : source.rows[numbers[column]];
    for (int group = 0; group < packed.groups; group += kSlabGroups)
      pack_slab(packed, rows, group, packed.slab(panel, group));
  });
}

}  // namespace prefold::PREFOLD_ISA
