#pragma once

#include "decode/networks/predictor.hpp"
#include "decode/search/search.hpp"

namespace transduct::detail::decode {

/// The packed networks and the search's settings, which all calls and streams of one `Decoder`
/// share. A model never changes once it is made, so threads need no lock.
struct Model {
  Model(const DecoderModel& given, const DecoderOptions& options);
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  /// A new search of one utterance, of the kind that the settings ask for.
  std::unique_ptr<Search> start_search() const;

  Joiner joiner;
  SearchSettings settings;
  std::unique_ptr<Predictor> predictor;
};

}  // namespace transduct::detail::decode
