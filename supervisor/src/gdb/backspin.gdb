# Backspin's settings and commands for gdb.

# The recording decides which signals arrive. Otherwise gdb warns whenever it leaves one backwards.
handle SIGABRT SIGBUS SIGFPE SIGHUP SIGILL SIGKILL SIGPIPE SIGQUIT SIGSEGV SIGSYS SIGTERM SIGUSR1 SIGUSR2 nopass

# Ending a replay loses nothing.
define hook-quit
  set confirm off
end

# A function that gdb calls runs in a copy of the process, which these throw away.
define backspin-end-calls
  if $_thread
    monitor end-calls
  end
end
define hook-print
  backspin-end-calls
end
define hookpost-print
  backspin-end-calls
end
define hookpost-call
  backspin-end-calls
end
if $_gdb_major < 15
  set unwindonsignal on
else
  set unwind-on-signal on
end

define when
  monitor when
end
document when
Print the number of the latest event, as `backspin dump` counts them.
end

# gdb would keep the event or checkpoint for the next plain `run`.
define hookpost-run
  set args
end

# These replace gdb's own commands, which it would ask about.
set $_backspin_confirm = $_gdb_setting("confirm")
set confirm off

define checkpoint
  monitor checkpoint
end
document checkpoint
Remember the present moment, for `restart`.
end

define info checkpoints
  monitor info checkpoints
end
document info checkpoints
List the checkpoints, each with its event and address.
end

define delete checkpoint
  monitor delete checkpoint $arg0
end
document delete checkpoint
Forget checkpoint N.
end

define restart
  run c$arg0
end
document restart
Go to checkpoint N, which may be earlier or later.
end

if $_backspin_confirm
  set confirm on
end
