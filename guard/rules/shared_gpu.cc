#include "guard/rules/shared_gpu.h"

#include <map>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace devguard {

std::optional<Explanation> ExplainSharedGpu(const std::vector<GpuChoice>& choices, bool are_ranks) {
  std::map<std::pair<std::string, std::string>, std::set<std::string>> users;
  for (const GpuChoice& choice : choices) users[{choice.host, choice.gpu}].insert(choice.process);
  for (const GpuChoice& choice : choices) {
    const std::set<std::string>& sharers = users.at({choice.host, choice.gpu});
    for (const std::string& other : choice.visible) {
      if (sharers.size() < 2 || users.contains({choice.host, other})) continue;
      Explanation explanation;
      explanation.message = absl::StrFormat("%s compute on %s, while %s on the same host idles.",
                                            absl::StrJoin(sharers, " and "), choice.gpu, other);
      explanation.hint = are_ranks
                             ? "torch.cuda.set_device(int(os.environ[\"LOCAL_RANK\"]))"
                             : "cluster = dask_cuda.LocalCUDACluster()  # one worker for each GPU";
      return explanation;
    }
  }
  return std::nullopt;
}

}  // namespace devguard
