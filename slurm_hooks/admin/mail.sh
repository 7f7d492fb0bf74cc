#!/bin/sh
# gpuenergy's MailProg for Slurm. `gpuenergy-slurm install` writes it, so do not edit it.
# Python only makes the body. Whatever becomes of that, this script sends the mail, once.
config=@CONFIG@ program=
export PATH="${PATH:-/usr/bin:/bin}"

# Read without Python, so that a mistake elsewhere in the file stops no mail.
[ -r "$config" ] && while IFS=' 	=' read -r key value || [ -n "$key" ]; do
    [ "$key" = mail_program ] && value=${value#[\"\']} && program=${value%%[\"\']*}
done <"$config"
[ -n "$program" ] || { [ -x /bin/mail ] && program=/bin/mail; } || program=/usr/bin/mail

# The body goes to a file: a process that hangs on the share would hold a pipe open.
# Slurm kills MailProg after 120 s.
body=
if draft=$(mktemp); then
    OMP_NUM_THREADS=1 timeout -s KILL 90 @COMMAND@ "$config" "$@" </dev/null >"$draft" &&
        body=$(cat "$draft")
    rm -f "$draft"
fi
[ -n "$body" ] || exec "$program" "$@" </dev/null
printf '%s\n' "$body" | "$program" "$@"
