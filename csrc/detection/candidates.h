// The boxes that enter a suppression, in the order in which it wants them.
#pragma once

#include "detection/geometry.h"

namespace se::detection {

template <class Shape>
struct Candidates {
  int64_t count;
  const Shape* shapes;
  const int32_t* rows;    // Where each stands in the input.
  const int64_t* labels;  // In the input's order; null if all belong to one class.

  SE_HD int64_t label(int64_t i) const { return labels ? labels[rows[i]] : 0; }

  SE_HD bool suppresses(int64_t i, int64_t j, double threshold) const {
    return shapes[i].bounds.meets(shapes[j].bounds) && label(i) == label(j) &&
           iou(shapes[i], shapes[j]) > threshold;
  }
};

template <class Shape, class T>
void require_numbers(Executor& ex, Candidates<Shape> boxes, const T* scores) {
  const int32_t bad = find_first(
      ex, boxes.count, SE_LAMBDA(int64_t i) {
        return !is_finite(boxes.shapes[i].size) || scores[boxes.rows[i]] != scores[boxes.rows[i]];
      });
  if (bad == kNoRow) return;
  const int32_t row = ex.read(boxes.rows + bad);
  require(!std::isnan(ex.read(scores + row)), "the score of box ", row, " is NaN");
  fail("box ", row, " is not finite; remove such boxes before suppression");
}

}  // namespace se::detection
