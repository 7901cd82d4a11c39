// Soft suppression. Boxes are sorted by class and position and cut into chunks; a step emits the
// best box of all, and only the chunks within its reach are visited.
#include "detection/candidates.h"
#include "detection/kernels.h"

namespace se::detection {
namespace {

constexpr int64_t kStepsPerWait = 64;

struct Rule {
  int method;
  double threshold, sigma, min_score;

  SE_HD double factor(double overlap) const {
    if (!(overlap > 0)) return 1;
    if (method == kGaussian) return std::exp(-overlap * overlap / sigma);
    return overlap < threshold ? 1 : method == kLinear ? 1 - overlap : 0;
  }
};

struct Leader {
  double score;
  int32_t row, box;  // Row kNoRow: nothing is left.

  SE_HD bool beats(const Leader& o) const {
    return score > o.score || (score == o.score && row < o.row);
  }

  SE_HD static Leader none() { return {-HUGE_VAL, kNoRow, 0}; }
};

struct Chunk {
  Leader leader;
  Bounds bounds;
  int64_t first_label, last_label;
  bool has_weak;  // Some score is below the least, and goes at the next step in its class.
};

// A score of NaN marks a box that was emitted or dropped.
template <class Shape, class T>
struct Pool {
  Candidates<Shape> boxes;
  int64_t chunk_size;
  T* scores;
  Rule rule;

  // Decays the scores of a chunk by box `emitted`, if that is not -1, and sums up what is left.
  SE_HD Chunk visit(int64_t index, int64_t emitted) const {
    const int64_t begin = index * chunk_size, end = lesser(begin + chunk_size, boxes.count);
    Chunk chunk{Leader::none(),
                {HUGE_VAL, HUGE_VAL, -HUGE_VAL, -HUGE_VAL},
                boxes.label(begin),
                boxes.label(end - 1),
                false};
    for (int64_t i = begin; i < end; ++i) {
      T score = scores[i];
      if (score != score) continue;
      if (emitted >= 0 && boxes.label(i) == boxes.label(emitted)) {
        score = T(score * rule.factor(iou(boxes.shapes[emitted], boxes.shapes[i])));
        const bool stays = i != emitted && score >= T(rule.min_score);
        scores[i] = stays ? score : T(NAN);
        if (!stays) continue;
      }
      const Leader self{score, boxes.rows[i], int32_t(i)};
      if (self.beats(chunk.leader)) chunk.leader = self;
      chunk.bounds = chunk.bounds.joined(boxes.shapes[i].bounds);
      chunk.has_weak |= score < T(rule.min_score);
    }
    return chunk;
  }

  SE_HD bool reaches(int64_t emitted, const Chunk& chunk) const {
    const int64_t label = boxes.label(emitted);
    return chunk.first_label <= label && label <= chunk.last_label &&
           (chunk.has_weak || chunk.leader.box == emitted ||
            chunk.bounds.meets(boxes.shapes[emitted].bounds));
  }
};

template <class Shape, class T>
int64_t emit(Executor& ex, Pool<Shape, T> pool, int64_t steps, int64_t* keep, T* kept_scores) {
  const int64_t count = ceil_div(pool.boxes.count, pool.chunk_size);
  const Buffer<Chunk> chunk_buffer = ex.scratch<Chunk>(count);
  const Buffer<int32_t> state = ex.scratch<int32_t>(2);
  Chunk* chunks = chunk_buffer.data;
  int32_t *kept = state.data, *latest = state.data + 1;
  fill(ex, state.data, 2, 0);
  ex.for_each(count, SE_LAMBDA(int64_t c) { chunks[c] = pool.visit(c, -1); }, pool.chunk_size);
  for (int64_t step = 0; step < steps; ++step) {
    if (step && step % kStepsPerWait == 0 && ex.read(kept) < step) break;
    ex.for_each(
        1, SE_LAMBDA(int64_t) {
          Leader best = Leader::none();
          for (int64_t c = 0; c < count; ++c) {
            if (chunks[c].leader.beats(best)) best = chunks[c].leader;
          }
          *latest = best.row == kNoRow ? -1 : best.box;
          if (best.row == kNoRow) return;
          keep[step] = best.row;
          kept_scores[step] = T(best.score);
          *kept = int32_t(step + 1);
        });
    ex.for_each(
        count, SE_LAMBDA(int64_t c) {
          if (*latest >= 0 && pool.reaches(*latest, chunks[c])) chunks[c] = pool.visit(c, *latest);
        });
  }
  return ex.read(kept);
}

template <class Shape, class T>
int64_t suppress(Executor& ex, In input, In scores, In labels, double offset, Rule rule,
                 int64_t max_count, Out keep, Out kept_scores) {
  const int64_t count = input.size(0), columns = input.size(1);
  const T* box = input.data<T>("boxes", {count, columns});
  const T* score = scores.data<T>("scores", {count});
  const int64_t* label = labels.data_or_null<int64_t>("labels", {count});
  const Ordering order = identity_ordering(ex, count);
  sort_by(ex, order, 64, SE_LAMBDA(int32_t row) { return sort_key(box[row * columns]); });
  if (label) {
    sort_by(
        ex, order, 64,
        SE_LAMBDA(int32_t row) { return uint64_t(label[row]) ^ uint64_t { 1 } << 63; });
  }
  const Buffer<Shape> shapes =
      make_shapes<Shape, T>(ex, input, {columns, offset, false}, order.rows.data);
  const Buffer<T> current = ex.scratch<T>(count);
  const Pool<Shape, T> pool{{count, shapes.data, order.rows.data, label},
                            1 + int64_t(std::sqrt(count / 8.0)),
                            current.data,
                            rule};
  require_numbers(ex, pool.boxes, score);
  ex.for_each(count, SE_LAMBDA(int64_t i) { pool.scores[i] = score[pool.boxes.rows[i]]; });
  return emit(ex, pool, lesser(count, max_count), keep.data<int64_t>("keep", {count}),
              kept_scores.data<T>("kept_scores", {count}));
}

}  // namespace

int64_t soft_nms(Executor& ex, In boxes, In scores, In labels, double threshold, double offset,
                 int method, double sigma, double min_score, int64_t max_count, Out keep,
                 Out kept_scores) {
  int64_t kept = 0;
  dispatch_boxes(boxes, [&](auto shape, auto real) {
    kept = suppress<decltype(shape), decltype(real)>(ex, boxes, scores, labels, offset,
                                                     {method, threshold, sigma, min_score},
                                                     max_count, keep, kept_scores);
  });
  return kept;
}

}  // namespace se::detection
