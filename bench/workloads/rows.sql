pragma journal_mode = wal;
create table item(id integer primary key, name text, weight integer);
insert into item
    select value, printf('item %x', value * 2654435761 % 4294967296), value * 7919 % 1000
    from generate_series(1, 400000);
create index item_by_name on item(name);
select count(*) from item where name > 'item 8';
