/* Forward and backward apart, on pruned logits; then the occupancy and the best path, from C. */
#include <stdio.h>
#include <stdlib.h>
#include <transduct/transduct.h>

/* Of the U + 1 columns of the lattice, each frame has logits for RANGE, from its start on. */
enum { T = 3, U = 2, RANGE = 2, V = 5, BLANK = 0 };

static void check(transduct_status status) {
  if (status == TRANSDUCT_OK) return;
  fprintf(stderr, "%s\n", transduct_last_error());
  exit(1);
}

int main(void) {
  float logits[T][RANGE][V] = {{{0}}}, gradient[T][RANGE][V], occupancy[T][U + 1], loss = 0;
  const int32_t targets[U] = {1, 2}, starts[T] = {0, 0, 1}, frames = T, labels = U;
  int64_t emitted[U];
  logits[1][0][targets[0]] = 1; /* Frame 1 favours the first label. */

  const transduct_rnnt_layouts layouts = {
      .size = sizeof layouts,
      .logits = {.dtype = TRANSDUCT_FLOAT32, .rank = 4, .shape = {1, T, RANGE, V}},
      .targets = {.dtype = TRANSDUCT_INT32, .rank = 2, .shape = {1, U}},
      .logit_lengths = {.dtype = TRANSDUCT_INT32, .rank = 1, .shape = {1}},
      .target_lengths = {.dtype = TRANSDUCT_INT32, .rank = 1, .shape = {1}},
      .range_starts = {.dtype = TRANSDUCT_INT32, .rank = 2, .shape = {1, T}},
  };
  const transduct_rnnt_options viterbi = {.size = sizeof viterbi, .best_path = 1};
  transduct_rnnt_plan sum = NULL, best = NULL;
  check(transduct_rnnt_plan_create(&layouts, BLANK, NULL, &sum));
  check(transduct_rnnt_plan_create(&layouts, BLANK, &viterbi, &best));

  /* The formula needs no plan. The best path's workspace is the larger, and serves both. */
  transduct_workspace_formula formula;
  check(transduct_rnnt_workspace_formula(TRANSDUCT_FLOAT32, &viterbi, &formula));
  const size_t size = (size_t)(formula.fixed + formula.per_utterance + U * formula.per_label_slot +
                               formula.per_cell * T * (U + 1));
  const transduct_rnnt_buffers buffers = {
      .size = sizeof buffers,
      .logits = logits,
      .targets = targets,
      .logit_lengths = &frames,
      .target_lengths = &labels,
      .loss = &loss,
      .gradient = gradient,
      .workspace = malloc(size),
      .workspace_size = size,
      .range_starts = starts,
  };

  const transduct_lattice_outputs cells = {
      .size = sizeof cells, .frames = T, .columns = U + 1, .occupancy = occupancy};
  check(transduct_rnnt_forward(sum, &buffers, NULL));
  check(transduct_rnnt_read_lattices(sum, &buffers, &cells, NULL));
  check(transduct_rnnt_backward(sum, &buffers, NULL));
  printf("loss %.4f, occupancy %.4f, ", loss, occupancy[1][0]);

  const transduct_lattice_outputs path = {.size = sizeof path, .label_frames = emitted};
  check(transduct_rnnt_forward(best, &buffers, NULL));
  check(transduct_rnnt_read_lattices(best, &buffers, &path, NULL));
  printf("labels at frames %d and %d\n", (int)emitted[0], (int)emitted[1]);

  free(buffers.workspace);
  transduct_rnnt_plan_destroy(sum);
  transduct_rnnt_plan_destroy(best);
  return 0;
}
