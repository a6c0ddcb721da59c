#ifndef CLI_MODEL_SESSION_H
#define CLI_MODEL_SESSION_H

/* What the commands of onnx-run share: the session's flags, opening it, and the profile afterwards. */

#include "cli/command.h"

extern const Flag session_flags[];

typedef ExitStatus SessionWork(const Call *call, OnnxFuseSession *session, void *context);

/* Opens the model that is the call's one operand, does the work, and shows the profile if the flags ask for one. */
ExitStatus with_session(const Call *call, SessionWork *work, void *context);
bool wants_profile(const Call *call);

#endif
