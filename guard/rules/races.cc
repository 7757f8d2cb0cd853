#include "guard/rules/races.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "guard/base/paths.h"

namespace devguard {
namespace {

std::string LineOfRace(ExpressionId expression, const SiteTable& sites) {
  const Site& site = sites.SiteOf(expression);
  return expression == kNowhere ? "an unknown line" : FileAndLine(site.file, site.line);
}

// Code that torch.compile has rewritten has no columns, and only its function's first line.
std::string AtWork(const Work& work, const SiteTable& sites) {
  const bool is_compiled =
      work.caller.expression != kNowhere && sites.expression(work.caller.expression).column < 0;
  return absl::StrCat(is_compiled ? ", in the function at " : " at ",
                      LineOfRace(work.caller.expression, sites));
}

std::string DescribeCopyRace(const Race& race, const SiteTable& sites) {
  const bool on_result = race.earlier.use.writes;
  return absl::StrFormat(
      "%s %s this non_blocking copy's %s%s the copy.\nIf the %s is behind, %s.",
      LineOfRace(race.other_site(), sites), race.later.writes ? "overwrites" : "reads",
      on_result ? "result" : "source",
      race.stream ? " on a stream that has not waited for" : ", and nothing has waited for",
      race.stream ? "copy" : "GPU",
      on_result ? "the data has not arrived" : "it gets the new data");
}

// Such as " in add()".
std::string InWork(const Work& work) {
  if (work.kind == Work::kKernel) return absl::StrCat(" in the kernel ", work.name);
  if (*work.name == '\0') return "";
  return absl::StrCat(" in ", work.in_backward ? "the backward pass's " : "", work.name, "()");
}

// Which of its arguments a kernel reads or writes is not seen.
const char* VerbOf(const Use& use) {
  return use.work.kind == Work::kKernel ? "uses" : use.writes ? "writes" : "reads";
}

std::string NameStream(const Fence& stream, const Work& work, const std::string& role,
                       const Cure& cure) {
  const std::string gpu = cure.Name(role + " gpu");
  if (stream.type == Fence::kBlockingStream)
    return gpu.empty() ? "the default stream" : "the default stream of cuda:" + gpu;
  if (const std::string name = cure.Name(role); !name.empty()) return "the stream `" + name + "`";
  if (work.kind == Work::kCollective) return "the stream of the collectives";
  return role == "later" ? "a side stream" : "another stream";
}

std::string DescribeStreamRace(const Race& race, const SiteTable& sites, const Cure& cure) {
  const Use& earlier = race.earlier.use;
  std::string later = NameStream(race.stream.value_or(Fence{}), race.later.work, "later", cure);
  later[0] = absl::ascii_toupper(later[0]);
  const std::string other = NameStream(race.earlier.stream, earlier.work, "earlier", cure);
  const std::string there = InWork(earlier.work) + AtWork(earlier.work, sites);
  std::string message;
  if (earlier.freed) {
    const ExpressionId made = earlier.freed->caller.expression;
    message = absl::StrCat(
        later, " ", VerbOf(race.later), " memory", InWork(race.later.work),
        " that the allocator has handed out again.\nIt last held ", cure.Name("tensor", "a tensor"),
        made != kNowhere ? ", made at " + LineOfRace(made, sites) + "," : "", " which ", other, " ",
        VerbOf(earlier), there, ".\nNothing has waited for that.");
    if (!cure.explanation.edit && earlier.freed->stream != earlier.epoch.stream)
      message += " Give that stream to the old tensor's record_stream(), or wait for it first.";
  } else {
    message = absl::StrCat(later, " ", VerbOf(race.later), " ", cure.Name("tensor", "a tensor"),
                           InWork(race.later.work), ".\nIt has not waited for ", other, ", which ",
                           VerbOf(earlier), " it", there, ".");
  }
  if (race.ignores_current_stream)
    message += "\nThat is torch's current stream, so the kernel should have been launched there.";
  return message;
}

}  // namespace

Explanation ExplainRace(const Race& race, const SiteTable& sites, const Cure& cure) {
  Explanation explanation =
      cure.Below(race.rule() == Rule::kAsyncRace ? DescribeCopyRace(race, sites)
                                                 : DescribeStreamRace(race, sites, cure));
  if (race.other_site() != kNowhere) explanation.other_site = sites.SiteOf(race.other_site());
  if (const auto& freed = race.earlier.use.freed; freed && freed->caller.expression != kNowhere)
    explanation.origin = sites.SiteOf(freed->caller.expression);
  if (const Site* inside = sites.InsideOf(race.variant)) {
    explanation.inside = *inside;
    if (race.later.work.caller.through_library)
      absl::StrAppend(&explanation.message, "\nThe later access is the library's, at ",
                      FileAndLine(inside->file, inside->line), ".");
  }
  if (race.outcome != Race::kWaited) explanation.outcome = DescribeOutcome(race);
  return explanation;
}

std::string DescribeOutcome(const Race& race) {
  switch (race.outcome) {
    case Race::kLeftAlone:
      break;
    case Race::kWaited:
      return race.rule() == Rule::kAsyncRace ? "Waited for the copy." : "Waited for that stream.";
    case Race::kGaveUp:
      return absl::StrCat("Not repaired: the earlier work failed or did not end within ",
                          kLongestRaceWaitSeconds, " s, and a longer wait could hang the program.");
    case Race::kCapturing:
      return "Not repaired: a CUDA graph is being captured, which a wait would spoil.";
  }
  return "";
}

}  // namespace devguard
