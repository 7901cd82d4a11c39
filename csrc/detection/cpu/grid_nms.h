// Suppression on the host: each box meets only the kept boxes in the grid cells that it covers.
#pragma once

#include <vector>

#include "detection/candidates.h"

namespace se::detection {

class BoxGrid {
 public:
  // Cells are no smaller than the root mean square of the boxes' sides, so whatever their sizes
  // the boxes cover at most nine cells on average.
  template <class Shape>
  BoxGrid(const Shape* shapes, int64_t count) : extent_(shapes[0].bounds) {
    double widths = 0, heights = 0;
    for (int64_t i = 0; i < count; ++i) {
      const Bounds& bounds = shapes[i].bounds;
      extent_ = extent_.joined(bounds);
      widths += bounds.width() * bounds.width();
      heights += bounds.height() * bounds.height();
    }
    const int64_t most = int64_t(std::sqrt(double(count)));
    columns_ = floor_within(extent_.width() / std::sqrt(widths / count), 1, most);
    rows_ = floor_within(extent_.height() / std::sqrt(heights / count), 1, most);
    per_x_ = columns_ / extent_.width();
    per_y_ = rows_ / extent_.height();
  }

  int64_t cells() const { return rows_ * columns_; }

  // Calls visit(cell) for the cells under `bounds` until it returns true.
  template <class Visit>
  bool any_cell(const Bounds& bounds, const Visit& visit) const {
    const int64_t left = column(bounds.x1), right = column(bounds.x2);
    for (int64_t y = row(bounds.y1), last = row(bounds.y2); y <= last; ++y) {
      for (int64_t x = left; x <= right; ++x) {
        if (visit(y * columns_ + x)) return true;
      }
    }
    return false;
  }

 private:
  int64_t column(double x) const {
    return floor_within((x - extent_.x1) * per_x_, 0, columns_ - 1);
  }
  int64_t row(double y) const { return floor_within((y - extent_.y1) * per_y_, 0, rows_ - 1); }

  Bounds extent_;
  int64_t columns_, rows_;
  double per_x_, per_y_;
};

// Visits the boxes in order while is_eligible(i), and returns how many it kept.
template <class Shape, class Eligible>
int64_t suppress_on_grid(const Candidates<Shape>& boxes, double threshold,
                         const Eligible& is_eligible, int64_t max_count, int64_t* keep) {
  struct Entry {
    Bounds bounds;
    int64_t label, box;
  };
  const int64_t count = partition_point(0, boxes.count, is_eligible);
  if (count == 0) return 0;
  const BoxGrid grid(boxes.shapes, count);
  std::vector<std::vector<Entry>> cells(grid.cells());
  std::vector<int32_t> last_rival(count, -1);  // Spares a second test in another shared cell.
  int64_t kept = 0;
  for (int32_t i = 0; i < count && kept < max_count; ++i) {
    poll_interrupt_every<16>(i);
    const Entry self{boxes.shapes[i].bounds, boxes.label(i), i};
    const bool suppressed = grid.any_cell(self.bounds, [&](int64_t cell) {
      for (const Entry& other : cells[cell]) {
        if (!((other.label == self.label) & other.bounds.meets(self.bounds))) continue;
        if (last_rival[other.box] == i) continue;
        last_rival[other.box] = i;
        if (iou(boxes.shapes[other.box], boxes.shapes[i]) > threshold) return true;
      }
      return false;
    });
    if (suppressed) continue;
    keep[kept++] = boxes.rows[i];
    grid.any_cell(self.bounds, [&](int64_t cell) { return cells[cell].push_back(self), false; });
  }
  return kept;
}

}  // namespace se::detection
