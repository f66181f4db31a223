# A timer that reads a counter, in a loop with no syscall.
use Time::HiRes 'ualarm';
my ($total, @seen, %table);
$SIG{ALRM} = sub { push @seen, $total };
ualarm(5000, 5000);
$table{++$total % 100} = "lap $total" while @seen < 16;
ualarm(0);
print "@seen\n";
