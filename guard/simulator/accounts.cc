#include "guard/simulator/accounts.h"

#include <c10/util/Exception.h>

#include <array>
#include <cstdio>
#include <string>

#include "guard/simulator/streams.h"

namespace devguard::simulator {
namespace {

std::array<Account, 16> accounts;

int64_t Rounded(size_t bytes) {
  constexpr size_t kBlock = 512;
  return static_cast<int64_t>((bytes + kBlock - 1) / kBlock * kBlock);
}

// As in torch's message, which programs and devguard's own rule read.
std::string SpellSize(int64_t bytes) {
  if (bytes <= 1024) return std::to_string(bytes) + " bytes";
  const int unit = bytes <= 1 << 20 ? 1 : bytes <= 1 << 30 ? 2 : 3;
  char text[32];
  std::snprintf(text, sizeof(text), "%.2f %ciB", static_cast<double>(bytes) / (1 << (10 * unit)),
                " KMG"[unit]);
  return text;
}

}  // namespace

void Statistic::Add(int64_t amount) {
  const int64_t now = current += amount;
  (amount > 0 ? allocated : freed) += std::abs(amount);
  for (int64_t seen = peak; seen < now && !peak.compare_exchange_weak(seen, now);) {
  }
}

Account& AccountOf(c10::DeviceIndex gpu) { return accounts.at(gpu); }

void CheckRoom(c10::DeviceIndex gpu, size_t bytes) {
  Account& account = AccountOf(gpu);
  const int64_t used = account.bytes.current;
  if (bytes == 0 || account.total == 0 || Rounded(bytes) <= account.allowed - used) return;
  if (event_sink.make_room()) return CheckRoom(gpu, bytes);
  ++account.failures;
  TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. Tried to allocate ",
                   SpellSize(Rounded(bytes)), ". GPU ", static_cast<int>(gpu),
                   " has a total capacity of ", SpellSize(account.total), " of which ",
                   SpellSize(std::max<int64_t>(account.total - used, 0)), " is free. ",
                   account.allowed < account.total ? SpellSize(account.allowed) + " allowed. " : "",
                   "This GPU is simulated.");
}

void Charge(c10::DeviceIndex gpu, size_t bytes) {
  CheckRoom(gpu, bytes);
  Overdraw(gpu, bytes);
}

void Overdraw(c10::DeviceIndex gpu, size_t bytes) {
  if (bytes == 0) return;
  Account& account = AccountOf(gpu);
  account.bytes.Add(Rounded(bytes));
  account.requested_bytes.Add(static_cast<int64_t>(bytes));
  account.allocations.Add(1);
}

void Refund(c10::DeviceIndex gpu, size_t bytes) {
  if (bytes == 0) return;
  Account& account = AccountOf(gpu);
  account.bytes.Add(-Rounded(bytes));
  account.requested_bytes.Add(-static_cast<int64_t>(bytes));
  account.allocations.Add(-1);
}

}  // namespace devguard::simulator
