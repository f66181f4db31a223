# Backspin's settings and commands for gdb.
#
# gdb parses expressions in the language of the selected frame, so the commands here use none but
# the names of convenience variables.

# The recording decides which signals arrive. Otherwise gdb warns whenever it leaves one backwards.
handle SIGABRT SIGBUS SIGFPE SIGHUP SIGILL SIGKILL SIGPIPE SIGQUIT SIGSEGV SIGSYS SIGTERM SIGUSR1 SIGUSR2 nopass

# Ending a replay loses nothing.
define hook-quit
  set confirm off
end

# gdb prints the output of `monitor` on stderr. So `monitor quietly` has the server keep its reply,
# which can then be read as a string at this address.
with language c -- set $_backspin_reply = 0xffffbac000000000
define backspin-print-reply
  if $_thread
    printf "%s", $_backspin_reply
  else
    monitor reply
  end
end

# This passes news to the server, if there is one.
define backspin-tell
  if $_thread
    monitor $arg0
  end
end

# A function that gdb calls runs in a copy of the process, which these throw away.
define hook-print
  backspin-tell end-calls
end
define hookpost-print
  backspin-tell end-calls
end
define hookpost-call
  backspin-tell end-calls
end
if $_gdb_major < 15
  set unwindonsignal on
else
  set unwind-on-signal on
end

# gdb would keep the event or checkpoint for the next plain `run`.
define hook-run
  set args
end
define hook-start
  set args
end

# `run` stops at the first instruction, and `start` is to go on to `main`.
define hookpost-start
  continue
end

# Ctrl-C can make gdb give a `run` up without telling the server.
define hook-continue
  backspin-tell before-continue
end

define when
  monitor quietly when
  backspin-print-reply
end
document when
Print the number of the latest event, as `backspin dump` counts them.
end

define when-tid
  monitor quietly when-tid
  backspin-print-reply
end
document when-tid
Print the recorded id of the thread that runs at this moment.
end

define when-time
  monitor quietly when-time
  backspin-print-reply
end
document when-time
Print the wall-clock time of this moment, in the recording host's zone.
end

define elapsed-time
  monitor quietly elapsed-time
  backspin-print-reply
end
document elapsed-time
Print the seconds from the start of the recording to this moment.
end

# The server replies first with the command that locates the value, and last with one that moves to its source.
define origin
  monitor quietly origin begin
  with language c -- set $_backspin_word = 0
  with language c -- set $_backspin_more = $argc
  while $_backspin_more
    eval "monitor quietly origin word $arg%d", $_backspin_word
    with language c -- set $_backspin_more = ++$_backspin_word < $argc
  end
  monitor quietly origin locate
  eval "%s", $_backspin_reply
  backspin-print-reply
  monitor quietly origin move
  eval "%s", $_backspin_reply
end
document origin
Print the chain of writes that the value of EXPR came from.
Usage: origin [--go] EXPR
EXPR is in memory, or is a register such as $rax. With --go, move to the chain's last link.
end

define info processes
  monitor quietly info processes
  backspin-print-reply
end
document info processes
List the recorded processes that are alive at this moment.
end

define process
  run p$arg0
end
document process
Debug the recorded process PID, from this same moment.
end

# gdb does not tell a server whether it stops at forks and execs, which matters going backwards.
define catch hookpost-fork
  backspin-tell catch-forks
end
define catch hookpost-vfork
  backspin-tell catch-forks
end
define catch hookpost-exec
  backspin-tell catch-execs
end
define tcatch hookpost-fork
  backspin-tell catch-forks
end
define tcatch hookpost-vfork
  backspin-tell catch-forks
end
define tcatch hookpost-exec
  backspin-tell catch-execs
end

# These replace gdb's own commands, which it would ask about.
with language c -- set $_backspin_confirm = $_gdb_setting("confirm")
set confirm off

define checkpoint
  monitor quietly checkpoint
  backspin-print-reply
end
document checkpoint
Remember the present moment, for `restart`.
end

define info checkpoints
  monitor quietly info checkpoints
  backspin-print-reply
end
document info checkpoints
List the checkpoints, each with its event and address.
end

define delete checkpoint
  monitor quietly delete checkpoint $arg0
  backspin-print-reply
end
document delete checkpoint
Forget checkpoint N.
end

# The server replies with the gdb command that takes gdb to the checkpoint.
define restart
  if $_thread
    monitor quietly restart $arg0
    eval "%s", $_backspin_reply
  else
    run c$arg0
  end
end
document restart
Go to checkpoint N, which may be earlier or later.
end

# Unlike `run`, this keeps the threads, and so the breakpoints that are for one thread.
define backspin-restart-in-place
  with scheduler-locking off -- continue
  monitor quietly after-restart
  eval "%s", $_backspin_reply
end

# A change to this setting makes gdb read the values of its watchpoints afresh.
define backspin-refresh-watchpoints
  with solib-search-path /nonexistent -- echo
end

if $_backspin_confirm
  set confirm on
end
