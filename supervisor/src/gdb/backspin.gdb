# Backspin's settings and commands for gdb.

# The recording decides which signals arrive. Otherwise gdb warns whenever it leaves one backwards.
handle SIGABRT SIGBUS SIGFPE SIGHUP SIGILL SIGKILL SIGPIPE SIGQUIT SIGSEGV SIGSYS SIGTERM SIGUSR1 SIGUSR2 nopass

# Ending a replay loses nothing.
define hook-quit
  set confirm off
end

define when
  monitor when
end
document when
Print the number of the latest event, as `backspin dump` counts them.
end
