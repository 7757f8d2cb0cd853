// Memory that a process shares with its workers: the children that it forks or that Python's
// multiprocessing starts, and theirs in turn. It has no name in any folder, so a killed process
// leaves nothing behind. Nobody waits for anybody, and every function is thread-safe.
#ifndef DEVGUARD_GUARD_PROCESS_WORKER_CHANNEL_H_
#define DEVGUARD_GUARD_PROCESS_WORKER_CHANNEL_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace devguard {

// Joins the parent's channel if this process is a worker, and otherwise makes one. Call it once.
void OpenWorkerChannel();

bool IsWorker();
bool HasHeardFromWorkers();

// Whether the parent is sure to get the message. It is not once it has ended or stopped listening.
bool SendToParent(absl::string_view message);
void StopListeningToWorkers();

// A position in the workers' messages, and the messages after one. A worker sees none.
int64_t EndOfWorkerMessages();
std::vector<std::string> WorkerMessages(int64_t since);

// Whether neither the parent nor any of its workers has announced this yet.
bool FirstAmongWorkers(absl::string_view announcement);
void ForgetAnnouncements();

}  // namespace devguard

#endif  // DEVGUARD_GUARD_PROCESS_WORKER_CHANNEL_H_
