#ifndef DEVGUARD_GUARD_IMPORT_SLOTS_WRAPPER_H_
#define DEVGUARD_GUARD_IMPORT_SLOTS_WRAPPER_H_

namespace devguard {

// A function that takes another's place in import slots.
struct Wrapper {
  const char* name;
  void* function;
  void** original;  // Set once, before the first slot leads to the wrapper.
};

// `Body` gets a function that runs the original, and then the arguments. `kUnique` gives each use
// an original of its own.
template <typename Signature, typename Body, int kUnique>
struct Wrapping;

template <typename Result, typename... Arguments, typename Body, int kUnique>
struct Wrapping<Result(Arguments...), Body, kUnique> {
  static Wrapper Named(const char* name) {
    return {name, reinterpret_cast<void*>(&Call), &original};
  }

 private:
  static Result Call(Arguments... arguments) {
    const auto function = reinterpret_cast<Result (*)(Arguments...)>(original);
    return Body{}([&] { return function(arguments...); }, arguments...);
  }

  static inline void* original = nullptr;
};

}  // namespace devguard

#endif  // DEVGUARD_GUARD_IMPORT_SLOTS_WRAPPER_H_
