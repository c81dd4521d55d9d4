// Decides for which embedding tables only the rows that were looked up are sent.
//
// Such a table is *split*. The gradient of its lookups comes last in backward, where nothing hides
// it, and is zero in most rows. So only those rows travel, after the close message. The rest of its
// gradient, as from a tied output layer, is its *dense part*. That comes early, and uses the slot.
//
// Every large table is tried. All that is learned comes from merged messages, so the ranks split a
// table, or stop doing so, together.
#pragma once

#include <map>
#include <optional>

#include "schedule/close_message.h"
#include "schedule/layout.h"

namespace flexreduce {

enum class TablePart { kLookup, kDense };

// For each of some tables, the rows that any rank has looked up.
using Rows = std::map<int, Bits>;

struct RowCosts {
  int64_t least_saving;  // In bytes.
  // As a share of the table. Beside a dense part, rows are sent on top of the whole table, which
  // costs time if the link is busy throughout.
  double most_rows_beside_dense_part = 0.25;
};

class EmbeddingRows {
 public:
  bool may_split(int parameter, const GradientSpec& spec, const RowCosts& costs) const;
  // Those for which splitting has paid, as opposed to those on trial.
  // Their slots come first, since only a dense part uses them.
  const Bits& split() const { return split_; }
  // With no costs, no table is split.
  void learn(const CloseMessage& merged, const Rows& rows, const std::vector<GradientSpec>& specs,
             const std::optional<RowCosts>& costs);

 private:
  struct History {
    int failures = 0;  // Rounds in a row in which splitting has not paid.
    int64_t next_try = 0;
    int64_t pause = 64;
  };

  bool has_paid(int table, const CloseMessage& merged, const Rows& rows, const GradientSpec& spec,
                const RowCosts& costs) const;

  int64_t rounds_ = 0;
  Bits split_;
  std::map<int, History> histories_;
};

}  // namespace flexreduce
