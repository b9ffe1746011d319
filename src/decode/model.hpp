#pragma once

#include "decode/networks/predictor.hpp"
#include "decode/search/search.hpp"

namespace transduct::detail::decode {

/// All that a decoder's calls and streams share. It never changes.
struct Model {
  Model(const DecoderModel& given, const DecoderOptions& options);
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  std::unique_ptr<Search> start_search() const;

  Joiner joiner;
  SearchSettings settings;
  std::unique_ptr<Predictor> predictor;
};

}  // namespace transduct::detail::decode
