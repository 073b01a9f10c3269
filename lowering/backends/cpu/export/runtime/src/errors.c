// Each thread's last error.
#include <stdarg.h>
#include <stdio.h>

#include "runtime.h"

static _Thread_local char message[1024];

model_status acc_fail(model_status status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  return status;
}

const char *model_error(void) { return message; }
