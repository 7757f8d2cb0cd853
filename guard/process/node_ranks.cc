#include "guard/process/node_ranks.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "guard/base/environment.h"
#include "guard/base/replace_file.h"

namespace devguard {
namespace {

struct Job {
  int owner = 0;  // The pid of the rank.
  std::string folder;
};

std::string ReadWhole(const std::string& path) {
  std::ifstream file(path);
  return {std::istreambuf_iterator<char>(file), {}};
}

// The variables of a launcher whose ranks on a node are all children of one process.
struct Launcher {
  const char* mark;  // Its ranks have it, and their parent does not.
  const char* rank;
  const char* local_ranks;
};

// The innermost first: torchrun may run under mpirun, and both under srun.
constexpr Launcher kLaunchers[] = {
    {"TORCHELASTIC_RUN_ID", "RANK", "LOCAL_WORLD_SIZE"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"},
    {"MPI_LOCALNRANKS", "PMI_RANK", "MPI_LOCALNRANKS"},
    {"SLURM_PROCID", "SLURM_PROCID", nullptr}};

const Launcher* FindLauncher() {
  for (const Launcher& launcher : kLaunchers) {
    if (!EnvironmentVariable(launcher.mark).empty()) return &launcher;
  }
  return nullptr;
}

int NumberIn(const char* variable) {
  int number = 0;
  return absl::SimpleAtoi(EnvironmentVariable(variable), &number) ? number : 0;
}

int LocalRanks(const Launcher& launcher) {
  if (launcher.local_ranks != nullptr) return NumberIn(launcher.local_ranks);
  // SLURM lists the node's tasks. A batch script is alone in its list, whatever SLURM_NTASKS says.
  if (const std::string tasks = EnvironmentVariable("SLURM_GTIDS"); !tasks.empty())
    return 1 + static_cast<int>(std::count(tasks.begin(), tasks.end(), ','));
  return NumberIn("SLURM_NNODES") > 1 ? 0 : NumberIn("SLURM_NTASKS");
}

// Nothing if the folder cannot be made, or is someone else's.
std::optional<Job> OpenJob() {
  const std::pair<std::string, std::string> parts =
      absl::StrSplit(EnvironmentVariable(kJobVariable), absl::MaxSplits(':', 1));
  Job job{0, parts.second};
  if (!absl::SimpleAtoi(parts.first, &job.owner)) return std::nullopt;
  mkdir(job.folder.c_str(), 0700);
  struct stat status {};
  const bool ours = lstat(job.folder.c_str(), &status) == 0 && S_ISDIR(status.st_mode) &&
                    status.st_uid == getuid();
  return ours ? std::optional(job) : std::nullopt;
}

bool Claim(const Job& job, absl::string_view name) {
  const int file =
      open(absl::StrCat(job.folder, "/", name).c_str(), O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  return file >= 0 ? close(file) == 0 : errno != EEXIST;
}

}  // namespace

std::string FindJob() {
  if (std::string inherited = EnvironmentVariable(kJobVariable); !inherited.empty())
    return inherited;
  const Launcher* launcher = FindLauncher();
  if (launcher == nullptr || LocalRanks(*launcher) < 2 ||
      EnvironmentVariable(launcher->rank).empty())
    return "";
  // The folder's name includes the launcher's start time, because its pid may be reused.
  const std::string stat = ReadWhole(absl::StrCat("/proc/", getppid(), "/stat"));
  const std::vector<std::string> fields = absl::StrSplit(stat.substr(stat.rfind(')') + 1), ' ');
  const std::string parents = ReadWhole(absl::StrCat("/proc/", getppid(), "/environ"));
  // Behind a wrapper script, each rank has a parent of its own.
  if (fields.size() <= 20 || absl::StrContains(parents, absl::StrCat(launcher->mark, "=")))
    return "";
  std::error_code ignored;
  return absl::StrFormat("%d:%s/devguard-job-%d-%s-%s", getpid(),
                         std::filesystem::temp_directory_path(ignored).string(), getppid(),
                         fields[20], EnvironmentVariable("TORCHELASTIC_RESTART_COUNT"));
}

bool FirstOnNode(absl::string_view announcement) {
  const std::optional<Job> job = OpenJob();
  // Not abseil's hash, which differs between processes.
  return !job ||
         Claim(*job, absl::StrCat("said-", std::hash<std::string>()(absl::StrCat(announcement))));
}

std::vector<std::string> PostToJob(absl::string_view topic, absl::string_view text) {
  const std::optional<Job> job = OpenJob();
  const Launcher* launcher = FindLauncher();
  if (!job || job->owner != getpid()) return {};
  // The program has cleared its environment.
  if (launcher == nullptr) return {absl::StrCat(text)};
  // Not by LOCAL_RANK, which torchrun --virtual-local-rank sets to 0 for every rank.
  const std::string folder = absl::StrCat(job->folder, "/", topic, "-by-rank");
  mkdir(folder.c_str(), 0700);
  if (ReplaceFile(absl::StrCat(folder, "/", EnvironmentVariable(launcher->rank)), text) != 0)
    return {absl::StrCat(text)};
  std::map<int, std::string> posted;
  std::error_code ignored;
  for (const auto& file : std::filesystem::directory_iterator(folder, ignored)) {
    if (int rank = 0; absl::SimpleAtoi(file.path().filename().string(), &rank))
      posted[rank] = file.path();
  }
  if (std::ssize(posted) < LocalRanks(*launcher) || !Claim(*job, topic)) return {};
  std::vector<std::string> texts;
  texts.reserve(posted.size());
  for (const auto& [rank, file] : posted) texts.push_back(ReadWhole(file));
  return texts;
}

std::optional<Report> LeaveJob(const Report& report) {
  const std::optional<Job> job = OpenJob();
  if (!job) return report;
  std::vector<Report> reports;
  if (job->owner != getpid()) {
    // A rank's child may end at any time, so it leaves its report for the last rank.
    if (!report.findings.empty())
      ReplaceFile(absl::StrCat(job->folder, "/child-", getpid(), ".json"), ToJson(report));
    return std::nullopt;
  }
  std::vector<std::string> texts = PostToJob("report", ToJson(report));
  if (texts.size() < 2) return texts.empty() ? std::nullopt : std::optional(report);
  std::error_code ignored;
  for (const auto& file : std::filesystem::directory_iterator(job->folder, ignored)) {
    if (file.path().extension() == ".json") texts.push_back(ReadWhole(file.path()));
  }
  std::filesystem::remove_all(job->folder, ignored);
  for (const std::string& text : texts) {
    if (absl::StatusOr<Report> read = FromJson(text); read.ok())
      reports.push_back(*std::move(read));
  }
  return Merge(reports);
}

}  // namespace devguard
