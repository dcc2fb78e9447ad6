-- psql runs this. Each value has the word confidential, or the number 987654.
copy items from stdin;
1	confidential one
2	confidential two
\.
copy (select * from items where id = 2) to stdout;
select 'confidential', E'\'confidential', $a$ confidential $a$, /* confidential */ 987654.5e3, U&'confidential';
set standard_conforming_strings = off;
select 'it\'s confidential', 'it\'s confidential';
select 'confidential'::int;
select * from salaries;
\dt
