#include "guard/rules/graphs.h"

#include "absl/strings/str_cat.h"
#include "guard/base/format.h"
#include "guard/base/paths.h"

namespace devguard {
namespace {

// Such as " at train.py:9", or nothing.
std::string AtGraphLine(ExpressionId expression, const SiteTable& sites) {
  const Site& site = sites.SiteOf(expression);
  return expression == kNowhere ? "" : " at " + FileAndLine(site.file, site.line);
}

std::optional<Site> SiteIfKnown(ExpressionId expression, const SiteTable& sites) {
  return expression == kNowhere ? std::nullopt : std::optional(sites.SiteOf(expression));
}

std::string DescribeChange(const GraphChange& change, const SiteTable& sites, const Cure& cure) {
  const std::string name =
      cure.Name("name", change.is_host_memory ? "a pinned tensor" : "a tensor");
  const std::string use = AtGraphLine(change.use, sites);
  // The source may show a line where no call of torch's has.
  const std::string at = change.line == kNowhere && !cure.Name("line").empty()
                             ? " at " + cure.Name("line")
                             : AtGraphLine(change.line, sites);
  switch (change.kind) {
    case GraphChange::kFreed:
      return absl::StrCat("uses ", name, use, ", but its memory was freed", at, ".");
    case GraphChange::kMoved:
      return absl::StrCat("uses ", name, use, ", but it has been given other memory", at, ".");
    case GraphChange::kGradient:
      return absl::StrCat("writes or reads gradients that were dropped", at,
                          ".\nThe parameters and the graph no longer have the same ones.");
    case GraphChange::kWorkspace:
      return absl::StrCat("gives cuBLAS a workspace", use, ", but torch has freed that", at,
                          ".\nIt was made on the capture's stream before the capture. Warm up on "
                          "another stream, or capture again.");
    case GraphChange::kHostValue:
      return absl::StrCat("has the value that ", cure.Name("name", "a CPU tensor"), " had", use,
                          ", but that has changed", at,
                          ".\nA capture reads a CPU tensor once, and keeps the number.");
    case GraphChange::kReplaced:
      return absl::StrCat("uses ", name, use, ", but that has been replaced", at, ".");
    case GraphChange::kSetting:
      return absl::StrCat("has ", name, " = ", cure.Name("before", "a constant"),
                          ", but the optimizer's has changed to ", cure.Name("after", "another"),
                          at, ".\nA capture keeps a Python number as a constant.");
    case GraphChange::kOverwritten:
      return absl::StrCat("reads another graph's result", use, ", but the replay", at,
                          " has overwritten that.\nGraphs that share a pool have to be replayed in "
                          "the order of their capture.");
  }
  return "";
}

const char* DescribeRefusal(CaptureRefusal refusal) {
  switch (refusal) {
    case CaptureRefusal::kWait:
      return "makes the host wait for the GPU";
    case CaptureRefusal::kQuery:
      return "asks whether the GPU has finished";
    case CaptureRefusal::kAllocation:
      return "asks CUDA for new memory";
    case CaptureRefusal::kCapturedEvent:
      return "asks about an event that was recorded in the capture";
    case CaptureRefusal::kOutsideWork:
      return "has the captured stream wait for work outside the capture";
    case CaptureRefusal::kDefaultStream:
      return "has the default stream wait for the capture";
  }
  return "";
}

std::string NameWork(const Work& work) {
  if (work.kind == Work::kKernel) return absl::StrCat("The kernel ", work.name);
  return *work.name == '\0' ? "This call" : absl::StrCat(work.name, "()");
}

std::string DescribeCaptureFault(const CaptureFault& fault, const std::string& capture) {
  const char* who = fault.is_other_thread ? "Another thread runs this line, which " : "This line ";
  const char* for_threads = fault.is_other_thread
                                ? "\nPause that thread meanwhile. Unless it calls synchronize(), "
                                  "capture_error_mode=\"thread_local\" also allows it."
                                : "";
  switch (fault.kind) {
    case CaptureFault::kRefused:
      return absl::StrCat(who, DescribeRefusal(fault.refusal), ". That has ended ", capture, ".",
                          for_threads);
    case CaptureFault::kOutsideCall:
      return absl::StrCat(
          who, "calls CUDA outside the captured stream, as a new allocation does. That has ended ",
          capture, ".", for_threads);
    case CaptureFault::kPageableCopy:
      return absl::StrCat("This line copies between the GPU and pageable host memory, which ",
                          capture,
                          " cannot hold.\nMake the tensor before the capture, or copy outside it.");
    case CaptureFault::kLibraryStart:
      return absl::StrCat("This line is the first use of cuBLAS or cuDNN, whose start has ended ",
                          capture, ".\nRun the same work once before the capture.");
    case CaptureFault::kGenerator:
      return absl::StrCat(
          "This line draws from a generator that ", capture,
          " does not know.\nGive it to the graph's register_generator_state() first.");
    case CaptureFault::kUnjoined:
      return absl::StrCat("Another stream has joined ", capture,
                          ", and has work that the captured stream has not waited for.\nCall "
                          "wait_stream() on the captured stream before the capture ends.");
    case CaptureFault::kLeftOut:
      return absl::StrCat(
          NameWork(fault.work), " runs on a stream that is not part of ", capture,
          ". It runs once, now, and no replay repeats it.\n",
          fault.work.kind == Work::kKernel
              ? "Launch it on torch's current stream."
              : "Stay on the captured stream, or fork from it and join it with wait_stream().");
    case CaptureFault::kHostDraw:
      return absl::StrCat("This line draws random numbers on the CPU during ", capture,
                          ".\nNo replay draws again. Draw on the GPU, or outside the capture.");
  }
  return "";
}

}  // namespace

const char* GraphChange::KindName() const {
  constexpr const char* kNames[] = {"freed",      "moved",    "gradient", "workspace",
                                    "host value", "replaced", "setting",  "overwritten"};
  return kNames[kind];
}

Explanation ExplainStaleGraph(const GraphChange& change, size_t others, ExpressionId captured,
                              const SiteTable& sites, const Cure& cure) {
  Explanation explanation =
      cure.Below(absl::StrCat("The graph that was captured", AtGraphLine(captured, sites), " ",
                              DescribeChange(change, sites, cure)));
  if (others > 0)
    absl::StrAppend(&explanation.message, "\nIt has ",
                    Plural(static_cast<int64_t>(others), "more such change"), ".");
  explanation.origin = SiteIfKnown(captured, sites);
  explanation.other_site = SiteIfKnown(change.line, sites);
  if (change.is_kept)
    explanation.outcome = "Kept the old memory alive, so the graph goes on with the old values.";
  return explanation;
}

Explanation ExplainHeldResult(ExpressionId captured, ExpressionId replay, const SiteTable& sites,
                              const Cure& cure) {
  Explanation explanation = cure.Below(absl::StrCat(
      "This keeps the output of the graph that was captured", AtGraphLine(captured, sites),
      ", and not a copy.\nThe replay", AtGraphLine(replay, sites),
      " overwrites it, so each result that is kept becomes the latest."));
  explanation.origin = SiteIfKnown(captured, sites);
  explanation.other_site = SiteIfKnown(replay, sites);
  return explanation;
}

Explanation ExplainSpoiltRead(const SpoiltRead& spoilt, const SiteTable& sites, const Cure& cure) {
  Explanation explanation = cure.Below(
      absl::StrCat(NameWork(spoilt.read), " reads a tensor that a capture has made",
                   AtGraphLine(spoilt.made, sites),
                   ".\nAnother graph in the same pool has a temporary there, and its replay",
                   AtGraphLine(spoilt.replay, sites),
                   " has overwritten it.\nClone the tensor before that replay, or give the graphs "
                   "separate pools."));
  explanation.origin = SiteIfKnown(spoilt.made, sites);
  explanation.other_site = SiteIfKnown(spoilt.replay, sites);
  return explanation;
}

Explanation ExplainCaptureFault(const CaptureFault& fault, ExpressionId captured,
                                const SiteTable& sites, const Cure& cure) {
  Explanation explanation =
      cure.Below(DescribeCaptureFault(fault, "the capture" + AtGraphLine(captured, sites)));
  explanation.other_site = SiteIfKnown(captured, sites);
  explanation.is_silent = fault.kind >= CaptureFault::kLeftOut;
  if (const Site* inside = sites.InsideOf(fault.work.caller.expression)) {
    explanation.inside = *inside;
    absl::StrAppend(&explanation.message, "\nThe call itself is at ",
                    FileAndLine(inside->file, inside->line), ".");
  }
  return explanation;
}

}  // namespace devguard
