#include "lattice/cpu/stages.hpp"
#include "lattice/utterances.hpp"

namespace transduct::detail::cpu {

void prepare(const Job& job) {
  const Problem& p = job.problem;
  const Workspace& w = job.workspace;
  w.header->layout_checksum = 0;  // If this run fails, an earlier one must not count.
  if (p.validate) check_integers(p);

  int64_t cells = 0;
  bool lengths_good = true;
  for (int32_t b = 0; b < p.batch; ++b) {
    Utterance& utterance = w.utterances[b];
    utterance = measure_utterance(p, b);
    lengths_good &= utterance.state != State::invalid;
    cells = place_utterance(p, b, cells, utterance);
    int32_t* labels = w.labels_of(b);
    for (int32_t u = 0; u < utterance.lattice.labels; ++u) {
      if (check_label(p, b, u).kind != Fault::none) utterance.state = State::invalid;
      labels[u] = static_cast<int32_t>(p.targets.at(b, u));
    }
    labels[utterance.lattice.labels] = p.blank;  // The last column has no label arc.
    if (p.variant.windowed) narrow_windows(job, b);
  }
  w.utterances[p.batch] = {p.rows, cells, {0, 0}, State::invalid};

  if (p.packed && (!lengths_good || cells != p.rows)) {
    for (int64_t b = 0; b < p.batch; ++b) w.utterances[b] = unplaced_utterance();
  }
}

}  // namespace transduct::detail::cpu
