// Linked into every program, since many of the tests' processes get no environment.
// A report goes to a file: its process may be one that is killed, or expected to fail.
const char *__asan_default_options(void) {
  return "log_path='" REPORTS "/report':log_exe_name=1:allocator_may_return_null=1";
}
