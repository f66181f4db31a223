# text.pl BYTES: prints about that much text, the same every time, with a few words common and most rare.
use strict;
use warnings;

srand 1;
my @words = map { join '', map { chr(97 + rand 26) } 0 .. 1 + rand 8 } 1 .. 20000;
for (my $left = shift; $left > 0;) {
    my $line = join(' ', map { $words[@words**rand() - 1] } 1 .. 12) . "\n";
    print $line;
    $left -= length $line;
}
