#include "guard/rules/messages.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "guard/base/format.h"
#include "guard/base/paths.h"

namespace devguard {

Explanation ExplainCallFault(const CallFault& fault, const Cure& cure) {
  // For each kind: what is wrong, and what to do if there is no edit.
  constexpr std::pair<const char*, const char*> kWords[] = {
      {"The generator is on $found, but the numbers are wanted on $wanted.",
       "Pass device=$literal to torch.Generator()."},
      {"torch.Tensor() and its typed forms can only make CPU tensors.",
       "torch.tensor() takes a device."},
      {"Only host memory can be pinned, and this data is already on $found.",
       "Keep it on the CPU, or give the DataLoader pin_memory=False."},
      {"This process has no $found.", "Ask for $literal instead."},
      {"The checkpoint asks for $found, which this process does not have.",
       "Pass map_location=$literal to torch.load()."},
      {"The weights are still on meta. Loading copies nothing into them unless it assigns.",
       "Pass assign=True to load_state_dict()."},
      {"This worker was forked after CUDA had started, so it cannot use the GPU.\nKeep the data on "
       "the CPU here and move each batch in the training loop, or spawn the workers.",
       "A DataLoader spawns them with multiprocessing_context=\"spawn\"."}};
  const auto filled = [&](const char* text) {
    return absl::StrReplaceAll(text, {{"$found", DeviceName(fault.found)},
                                      {"$wanted", DeviceName(fault.wanted)},
                                      {"$literal", fault.literal()}});
  };
  const auto [message, advice] = kWords[fault.kind];
  Explanation explanation = cure.Below(filled(message));
  if (!explanation.edit && cure.Name("has advice").empty())
    explanation.message += "\n" + filled(advice);
  return explanation;
}

Explanation ExplainHostRead(const TensorFacts& tensor, const Provenance& provenance,
                            const std::string& reader, const Cure& cure) {
  std::string message = absl::StrFormat(
      "%s (%s) is on %s, but %s can only read host memory.", cure.Name("tensor", "A tensor"),
      Describe(tensor), DeviceName(tensor.place.device), reader.empty() ? "numpy" : reader);
  if (provenance.made) absl::StrAppend(&message, "\nIt ", provenance.Words(), ".");
  Explanation explanation = cure.Below(message);
  explanation.origin = provenance.made;
  return explanation;
}

Explanation ExplainMovedLeaf(LeafSymptom symptom, const Site& access, const Cure& cure) {
  constexpr const char* kSymptoms[] = {"%s reads its .grad, which stays None.",
                                       "The backward pass at %s sends its gradient to an original "
                                       "that nothing holds, so it never trains.",
                                       "The optimizer has changed the original since, but the "
                                       "backward pass at %s still uses this stale copy.",
                                       "The optimizer at %s cannot train it."};
  return cure.Below(
      absl::StrCat("Moving a tensor that requires grad makes a copy that is no leaf.\n",
                   absl::StrReplaceAll(kSymptoms[static_cast<int>(symptom)],
                                       {{"%s", FileAndLine(access.file, access.line)}})));
}

}  // namespace devguard
